/* Takes the place of cuda.c at link time, with mock_cuda.c as the libcuda.so.1 that it loads. No
 * test can then reach a real GPU, whatever is installed. */
#include <dlfcn.h>

#include "mock_cuda.h"

#define dlopen(name, flags) mock_cuda_library(name)
#define dlsym(library, name) mock_cuda_symbol(name)
#define dlerror() "no such library"

#include "device/cuda.c" // NOLINT(bugprone-suspicious-include)
