/* As much of libamdhip64.so as Triton's launcher uses. It runs nothing.
 *
 * Each launch adds a line of JSON to the file that HIP_STUB_LOG names. As in the real runtime,
 * the kernel's own code object says how many arguments it has, and their sizes and kinds.
 */
#define _GNU_SOURCE
#define __HIP_PLATFORM_AMD__
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct ihipModule_t { char *image; size_t size; };
struct ihipModuleSymbol_t { hipModule_t module; char *name; };

hipError_t hipDriverGetVersion(int *version) { *version = 70200000; return hipSuccess; }
hipError_t hipGetLastError(void) { return hipSuccess; }
const char *hipGetErrorString(hipError_t error) { return "not in the stub"; }
static hipError_t unsupported(void) { return hipErrorNotSupported; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *card, int device) {
  *card = (hipDeviceProp_t){.warpSize = 64, .sharedMemPerBlock = 65536, .multiProcessorCount = 304,
                            .gcnArchName = "gfx942:sramecc+:xnack-"};
  return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *answer, hipPointer_attribute what, hipDeviceptr_t address) {
  *(hipDeviceptr_t *)answer = address;
  return hipSuccess;
}

hipError_t hipFuncGetAttribute(int *answer, hipFunction_attribute what, hipFunction_t function) {
  *answer = what == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count,
                               hipJitOption *options, void **values) {
  size_t size = ((const Elf64_Ehdr *)image)->e_shoff;
  *module = malloc(sizeof **module);
  **module = (struct ihipModule_t){memcpy(malloc(size), image, size), size};
  return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  *function = malloc(sizeof **function);
  **function = (struct ihipModuleSymbol_t){module, strdup(name)};
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z,
                                 unsigned lds, hipStream_t stream, void **arguments, void **extra) {
  FILE *log = fopen(getenv("HIP_STUB_LOG"), "a");
  unsigned checksum = 0;
  for (size_t i = 0; i < function->module->size; i++)
    checksum = checksum * 31 + (unsigned char)function->module->image[i];
  fprintf(log, "{\"pid\": %d, \"kernel\": \"%s\", \"grid\": [%u, %u, %u], \"threads\": %u, "
               "\"lds\": %u, \"stream\": %zu, \"checksum\": %u, \"arguments\": [",
          getpid(), function->name, x, y, z, threads, lds, (size_t)stream, checksum);
  /* The metadata is MessagePack. Each argument has the key ".size", a one-byte number, the key
   * ".value_kind", and a string. Those that the runtime fills in itself come last. */
  char *at = function->module->image, *end = at + function->module->size;
  for (int i = 0; (at = memmem(at, end - at, "\xa5.size", 6)); i++, at++) {
    const char *kind = at + strlen("\xa5.size" "n" "\xab.value_kind" "s");
    int is_address = !strncmp(kind, "global_buffer", 13);
    if (!is_address && strncmp(kind, "by_value", 8)) break;
    unsigned long long bits = 0;
    memcpy(&bits, arguments[i], at[6] < 8 ? at[6] : 8);
    fprintf(log, "%s[\"%s\", %llu]", i ? ", " : "", is_address ? "address" : "value", bits);
  }
  fputs("]}\n", log);
  fclose(log);
  return hipSuccess;
}

hipError_t hipGetProcAddress(const char *name, void **found, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
/* The header adds a suffix to some names, so only the start is compared. */
#define OFFER(function) if (!strncmp(name, #function, strlen(#function))) *found = function
  *found = unsupported;
  OFFER(hipGetLastError); OFFER(hipGetErrorString); OFFER(hipGetDeviceProperties);
  OFFER(hipPointerGetAttribute); OFFER(hipFuncGetAttribute); OFFER(hipModuleLoadDataEx);
  OFFER(hipModuleUnload); OFFER(hipModuleGetFunction); OFFER(hipModuleLaunchKernel);
  return hipSuccess;
}
