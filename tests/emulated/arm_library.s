// The library functions that the ARM program calls. `serve` in arm.cpp carries them out, by their number here.
.set number, 0
.irp name, memcpy, memset, logf, _ZnwmSt11align_val_t, _ZdlPvSt11align_val_t, getauxval, _Unwind_Resume, __gxx_personality_v0, __cxa_throw_bad_array_new_length
.globl \name
\name: mov x8, number; svc 0; ret
.set number, number + 1
.endr
