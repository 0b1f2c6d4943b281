/* A mock of libcuda with two cards, enough to be surveyed. The environment sets its version
   (MOCK_VERSION) and what cuInit answers (MOCK_INIT). */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int retained, pushed; /* read by the test */
static size_t current;

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

int cuInit(unsigned flags) { return setting("MOCK_INIT", 0); }
int cuDriverGetVersion(int *version) { *version = setting("MOCK_VERSION", 12080); return 0; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_MOCK"; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Mock %d", device); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)12 << 30; return 0; }
int cuDeviceGetUuid_v2(char *id, int device) { memset(id, 0xa0 + device, 16); return 0; }

/* 75 and 76 are the compute capability: 8.6 on card 0, and 5.2 on card 1. */
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 8 - 3 * device : which == 76 ? 6 - 4 * device : 0;
    return 0;
}

int cuDevicePrimaryCtxRetain(size_t *context, int device) { retained++; *context = device + 1; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { retained--; return 0; }
int cuCtxPushCurrent_v2(size_t context) { pushed++; current = context; return 0; }
int cuCtxPopCurrent_v2(size_t *context) { pushed--; *context = current; current = 0; return 0; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = current << 30, *total = (size_t)12 << 30;
    return current ? 0 : 201;
}
