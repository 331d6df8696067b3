// A libcuda.so.1 for Triton's launcher to link to. It loads nothing, and hands launches to a callback.
#include <stdint.h>

#include "cuda.h"

int shared_bytes;
int (*on_launch)(intptr_t function, unsigned x, unsigned y, unsigned z, unsigned threads, void **parameters);
static intptr_t modules;

#define SUCCEEDS(statement) { statement; return CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) SUCCEEDS()
CUresult cuDriverGetVersion(int *version) SUCCEEDS(*version = 13000)
CUresult cuGetErrorString(CUresult error, const char **text) SUCCEEDS(*text = "the simulator stopped")
CUresult cuDeviceGet(CUdevice *device, int ordinal) SUCCEEDS(*device = ordinal)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) SUCCEEDS(*context = (CUcontext)1)
CUresult cuCtxGetCurrent(CUcontext *context) SUCCEEDS(*context = (CUcontext)1)
CUresult cuCtxSetCurrent(CUcontext context) SUCCEEDS()
CUresult cuCtxGetDevice(CUdevice *device) SUCCEEDS(*device = 0)
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) SUCCEEDS(*value = 0)
CUresult cuCtxSetLimit(CUlimit limit, size_t value) SUCCEEDS()
CUresult cuModuleLoadData(CUmodule *module, const void *image) SUCCEEDS(*module = (CUmodule)++modules)
CUresult cuModuleUnload(CUmodule module) SUCCEEDS()
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
    SUCCEEDS(*function = (CUfunction)module)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
    SUCCEEDS(*value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) SUCCEEDS()
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) SUCCEEDS()
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
    SUCCEEDS(*(CUdeviceptr *)value = pointer)

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: SUCCEEDS(*value = shared_bytes)
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: SUCCEEDS(*value = 32)
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: SUCCEEDS(*value = 132)
    default: SUCCEEDS(*value = 0)
  }
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  int failed = on_launch((intptr_t)function, config->gridDimX, config->gridDimY, config->gridDimZ,
                         config->blockDimX, parameters);
  return failed ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}
