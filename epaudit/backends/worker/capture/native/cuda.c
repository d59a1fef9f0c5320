// Reads a GPU's memory through the driver that the program has loaded.
#include "capture.h"

#include <dlfcn.h>

enum { ATTRIBUTE_CONTEXT = 1 };

// It first waits for the device, since the program may fill and read buffers on streams of its own.
bool copy_from_cuda(void *host, const void *device, size_t size) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), *context = NULL;
    if (!driver) return false;
    int (*attribute)(void *, int, const void *) = dlsym(driver, "cuPointerGetAttribute");
    int (*push)(void *) = dlsym(driver, "cuCtxPushCurrent_v2");
    int (*pop)(void **) = dlsym(driver, "cuCtxPopCurrent_v2");
    int (*wait)(void) = dlsym(driver, "cuCtxSynchronize");
    int (*copy)(void *, const void *, size_t) = dlsym(driver, "cuMemcpyDtoH_v2");
    bool is_copied = attribute && push && pop && wait && copy;
    // Memory from a pool has no context, and the thread's own will do.
    is_copied = is_copied && !attribute(&context, ATTRIBUTE_CONTEXT, device);
    if (is_copied && context && push(context)) is_copied = false, context = NULL;
    is_copied = is_copied && !wait() && !copy(host, device, size);
    if (context) pop(&context);
    dlclose(driver);
    return is_copied;
}
