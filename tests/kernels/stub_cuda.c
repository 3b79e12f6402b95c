// A libcuda with one device that runs nothing. stub_driver.py sets the two variables.
#include <stdint.h>

enum { SUCCESS = 0, INVALID_VALUE = 1 };
enum { FUNCTION_MAX_THREADS = 0, DEVICE_WARP_SIZE = 10, DEVICE_MAX_SHARED_MEMORY = 97 };

typedef struct {
  unsigned grid[3], block[3];
} LaunchConfig;  // the first fields of CUlaunchConfig

int shared_memory;
void (*on_launch)(void **parameters);

int cuLaunchKernelEx(const LaunchConfig *config, void *function, void **parameters, void **extra) {
  if (config->grid[0] > INT32_MAX || config->grid[1] > UINT16_MAX || config->grid[2] > UINT16_MAX) return INVALID_VALUE;
  on_launch(parameters);
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == DEVICE_MAX_SHARED_MEMORY ? shared_memory : attribute == DEVICE_WARP_SIZE ? 32 : 1;
  return SUCCESS;
}

#define ANSWERS(name, parameters, answer) \
  int name parameters { return *out = answer, SUCCESS; }

ANSWERS(cuCtxGetCurrent, (void **out), (void *)1)
ANSWERS(cuCtxGetDevice, (int *out), 0)
ANSWERS(cuDeviceGet, (int *out, int ordinal), 0)
ANSWERS(cuDriverGetVersion, (int *out), 13000)
ANSWERS(cuFuncGetAttribute, (int *out, int attribute, void *function), attribute == FUNCTION_MAX_THREADS ? 1024 : 0)
ANSWERS(cuGetErrorString, (int error, const char **out), "the grid is too large")
ANSWERS(cuModuleGetFunction, (void **out, void *module, const char *name), (void *)1)
ANSWERS(cuModuleLoadData, (void **out, const void *image), (void *)1)
ANSWERS(cuPointerGetAttribute, (uint64_t *out, int attribute, uint64_t pointer), pointer)

#define ACCEPTS(name) \
  int name() { return SUCCESS; }

ACCEPTS(cuCtxGetLimit)
ACCEPTS(cuCtxSetCurrent)
ACCEPTS(cuCtxSetLimit)
ACCEPTS(cuDevicePrimaryCtxRetain)
ACCEPTS(cuFuncSetAttribute)
ACCEPTS(cuFuncSetCacheConfig)
ACCEPTS(cuModuleUnload)
ACCEPTS(cuPointerGetAttributes)
