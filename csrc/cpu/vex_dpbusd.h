// The assembly of `{vex} vpdpbusd %2, %1, %0`, AVX-VNNI's product of bytes, on three of the registers ymm0 to ymm15.
//
// Binutils know that instruction from 2.36 on, and RHEL 9 has GCC 11 with 2.35. So this finds each register's number,
// and spells out the encoding, which is VEX.256.66.0F38.W0 50 /r.
#pragma once

#define VEX_DPBUSD                                             \
  ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"             \
  ".ifc %0,%%ymm\\n\n .set .Lsum, \\n\n .endif\n"              \
  ".ifc %1,%%ymm\\n\n .set .Lleft, \\n\n .endif\n"             \
  ".ifc %2,%%ymm\\n\n .set .Lright, \\n\n .endif\n"            \
  ".endr\n"                                                    \
  ".byte 0xc4, 0xe2 - (.Lsum & 8) * 16 - (.Lright & 8) * 4\n" \
  ".byte (15 - .Lleft) * 8 + 5, 0x50\n"                        \
  ".byte 0xc0 + (.Lsum & 7) * 8 + (.Lright & 7)"
