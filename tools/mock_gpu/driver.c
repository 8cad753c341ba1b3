// Answers the calls that PyTorch and Triton make to CUDA's runtime, its driver and
// cuBLAS, as an H100 would. Kernels are counted and never run. build.py adds a stub
// that just succeeds for each call that is not defined here.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cuda.h>
#include <cuda_runtime_api.h>

enum {
  MAX_DEVICES = 16,
  HOST = -1,
  PAGE_BYTES = 2 << 20,
  MAX_THREADS = 1024,
  REGISTERS = 32,
};

static size_t setting(const char* name) {
  const char* value = getenv(name);
  return value ? strtoull(value, NULL, 10) : 0;
}

static void* new_handle(void) {
  static atomic_uintptr_t last = 0x1000;
  return (void*)(last += 0x100);
}

// Errors

static _Thread_local cudaError_t last_error;

static cudaError_t fail(cudaError_t error) {
  return last_error = error;
}

cudaError_t cudaPeekAtLastError(void) {
  return last_error;
}

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "not supported by the mock GPU";
  }
}

const char* cudaGetErrorName(cudaError_t error) {
  return cudaGetErrorString(error);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}

int cuptiGetResultString(int error, const char** text) {
  return cuGetErrorString(CUDA_ERROR_NOT_SUPPORTED, text);
}

// Devices

static _Thread_local int current_device;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = setting("MOCK_GPU_DEVICES");
  return cudaSuccess;
}

CUresult cuDeviceGetCount(int* count) {
  return (CUresult)cudaGetDeviceCount(count);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= MAX_DEVICES ||
      (size_t)device >= setting("MOCK_GPU_DEVICES")) {
    return fail(cudaErrorInvalidDevice);
  }
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return (CUresult)cudaGetDevice(device);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)(uintptr_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return cuDevicePrimaryCtxRetain(context, current_device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

CUresult cuDriverGetVersion(int* version) {
  return (CUresult)cudaDriverGetVersion(version);
}

// Ten times the compute capability, as in sm_90.
static int capability(void) {
  return setting("MOCK_GPU_CAPABILITY");
}

static const struct cudaDeviceProp H100 = {
    .name = "NVIDIA H100 80GB HBM3",
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = MAX_THREADS,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {MAX_THREADS, MAX_THREADS, 64},
    .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
    .regsPerBlock = 64 << 10,
    .regsPerMultiprocessor = 64 << 10,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
    .totalConstMem = 64 << 10,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .unifiedAddressing = 1,
    .cooperativeLaunch = 1,
};

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = H100;
  properties->major = capability() / 10;
  properties->minor = capability() % 10;
  const char* name = getenv("MOCK_GPU_NAME");
  if (name && *name) {
    strncpy(properties->name, name, sizeof properties->name - 1);
  }
  properties->totalGlobalMem = setting("MOCK_GPU_MEMORY_BYTES");
  return cudaSuccess;
}

static int attribute_of_h100(CUdevice_attribute attribute) {
#define ANSWER(name, value)        \
  case CU_DEVICE_ATTRIBUTE_##name: \
    return value
  switch (attribute) {
    ANSWER(CLOCK_RATE, 1980000);
    ANSWER(COMPUTE_CAPABILITY_MAJOR, capability() / 10);
    ANSWER(COMPUTE_CAPABILITY_MINOR, capability() % 10);
    ANSWER(COOPERATIVE_LAUNCH, H100.cooperativeLaunch);
    ANSWER(GLOBAL_MEMORY_BUS_WIDTH, H100.memoryBusWidth);
    ANSWER(L2_CACHE_SIZE, H100.l2CacheSize);
    ANSWER(MAX_BLOCKS_PER_MULTIPROCESSOR, H100.maxBlocksPerMultiProcessor);
    ANSWER(MAX_BLOCK_DIM_X, H100.maxThreadsDim[0]);
    ANSWER(MAX_BLOCK_DIM_Y, H100.maxThreadsDim[1]);
    ANSWER(MAX_BLOCK_DIM_Z, H100.maxThreadsDim[2]);
    ANSWER(MAX_GRID_DIM_X, H100.maxGridSize[0]);
    ANSWER(MAX_GRID_DIM_Y, H100.maxGridSize[1]);
    ANSWER(MAX_GRID_DIM_Z, H100.maxGridSize[2]);
    ANSWER(MAX_REGISTERS_PER_BLOCK, H100.regsPerBlock);
    ANSWER(MAX_REGISTERS_PER_MULTIPROCESSOR, H100.regsPerMultiprocessor);
    ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, H100.sharedMemPerBlock);
    ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, H100.sharedMemPerBlockOptin);
    ANSWER(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, H100.sharedMemPerMultiprocessor);
    ANSWER(MAX_THREADS_PER_BLOCK, H100.maxThreadsPerBlock);
    ANSWER(MAX_THREADS_PER_MULTIPROCESSOR, H100.maxThreadsPerMultiProcessor);
    ANSWER(MEMORY_CLOCK_RATE, 2619000);
    ANSWER(MULTIPROCESSOR_COUNT, H100.multiProcessorCount);
    ANSWER(TOTAL_CONSTANT_MEMORY, H100.totalConstMem);
    ANSWER(UNIFIED_ADDRESSING, H100.unifiedAddressing);
    ANSWER(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
    ANSWER(WARP_SIZE, H100.warpSize);
    default:
      return 0;
  }
#undef ANSWER
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  *value = attribute_of_h100(which);
  return CUDA_SUCCESS;
}

// The runtime numbers its attributes as the driver does.
cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr which, int device) {
  *value = attribute_of_h100((CUdevice_attribute)which);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name,
    void** function,
    unsigned version,
    unsigned long long flags,
    enum cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) {
    *result = *function ? cudaDriverEntryPointSuccess
                        : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

// Memory. A device's is a range of addresses that the process may not touch.

typedef struct Block {
  char* start;
  size_t bytes;
  // What counts against the device. Addresses that are only reserved count nothing.
  size_t charged_bytes;
  int device;
  struct Block* next;
} Block;

static const size_t ARENA_BYTES = (size_t)1 << 44;
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;
static char* arena;
// Those of the devices are in the order of their addresses.
static Block *device_blocks, *pinned_blocks;
static size_t used_bytes[MAX_DEVICES];

static size_t whole_pages(size_t bytes) {
  return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

static size_t free_bytes(int device) {
  return setting("MOCK_GPU_MEMORY_BYTES") - setting("MOCK_GPU_CONTEXT_BYTES") -
      used_bytes[device];
}

static char* insert(Block** link, Block block) {
  block.next = *link;
  if (!(*link = malloc(sizeof block))) {
    abort();
  }
  **link = block;
  return block.start;
}

// The link to the block that holds `pointer`, or else the list's last, which is NULL.
static Block** find(Block** link, const void* pointer) {
  while (*link && (uintptr_t)pointer - (uintptr_t)(*link)->start >= (*link)->bytes) {
    link = &(*link)->next;
  }
  return link;
}

// The lowest addresses that are free, so that a run can be repeated. NULL if none are.
static char* allocate(int device, size_t bytes, bool is_backed) {
  pthread_mutex_lock(&memory_lock);
  if (!arena) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char* mapped = mmap(NULL, ARENA_BYTES + PAGE_BYTES, PROT_NONE, flags, -1, 0);
    if (mapped == MAP_FAILED) {
      abort();
    }
    arena = (char*)whole_pages((uintptr_t)mapped);
  }
  bytes = whole_pages(bytes ? bytes : 1);
  Block block = {arena, bytes, is_backed ? bytes : 0, device, NULL};
  Block** link = &device_blocks;
  while (*link && (size_t)((*link)->start - block.start) < bytes) {
    block.start = (*link)->start + (*link)->bytes;
    link = &(*link)->next;
  }
  char* start = NULL;
  if (block.charged_bytes <= free_bytes(device) &&
      bytes <= ARENA_BYTES - (block.start - arena)) {
    used_bytes[device] += block.charged_bytes;
    start = insert(link, block);
  }
  pthread_mutex_unlock(&memory_lock);
  return start;
}

static void release(Block** list, const void* pointer) {
  pthread_mutex_lock(&memory_lock);
  Block **link = find(list, pointer), *block = *link;
  if (block) {
    if (block->device != HOST) {
      used_bytes[block->device] -= block->charged_bytes;
    }
    *link = block->next;
    free(block);
  }
  pthread_mutex_unlock(&memory_lock);
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = allocate(current_device, bytes, true);
  return *pointer ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* pointer) {
  release(&device_blocks, pointer);
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t stream) {
  return fail(cudaErrorNotSupported);
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  pthread_mutex_lock(&memory_lock);
  *available = free_bytes(current_device);
  pthread_mutex_unlock(&memory_lock);
  *total = setting("MOCK_GPU_MEMORY_BYTES");
  return cudaSuccess;
}

// Expandable segments reserve addresses first, and take pages as they grow.
CUresult cuMemAddressReserve(
    CUdeviceptr* pointer,
    size_t bytes,
    size_t alignment,
    CUdeviceptr wanted,
    unsigned long long flags) {
  *pointer = (CUdeviceptr)allocate(current_device, bytes, false);
  return *pointer ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) {
  return (CUresult)cudaFree((void*)pointer);
}

CUresult cuMemCreate(
    CUmemGenericAllocationHandle* handle,
    size_t bytes,
    const CUmemAllocationProp* properties,
    unsigned long long flags) {
  *handle = (uintptr_t)allocate(properties->location.id, bytes, true);
  return *handle ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return (CUresult)cudaFree((void*)handle);
}

CUresult cuMemGetAllocationGranularity(
    size_t* bytes,
    const CUmemAllocationProp* properties,
    CUmemAllocationGranularity_flags option) {
  *bytes = PAGE_BYTES;
  return CUDA_SUCCESS;
}

long sysconf(int name) {
  long (*real)(int) = (long (*)(int))dlsym(RTLD_NEXT, "sysconf");
  size_t host_bytes = name == _SC_PHYS_PAGES ? setting("MOCK_GPU_HOST_BYTES") : 0;
  return host_bytes ? (long)host_bytes / real(_SC_PAGESIZE) : real(name);
}

// Pinned memory takes RAM only where the process itself writes to it.
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  bytes = bytes ? bytes : 1;
  int kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, kind, -1, 0);
  if (*pointer == MAP_FAILED) {
    return fail(cudaErrorMemoryAllocation);
  }
  pthread_mutex_lock(&memory_lock);
  insert(&pinned_blocks, (Block){*pointer, bytes, 0, HOST, NULL});
  pthread_mutex_unlock(&memory_lock);
  return cudaSuccess;
}

// 0 if `pointer` is in no pinned block.
static size_t pinned_block_bytes(const void* pointer) {
  pthread_mutex_lock(&memory_lock);
  const Block* block = *find(&pinned_blocks, pointer);
  size_t bytes = block ? block->bytes : 0;
  pthread_mutex_unlock(&memory_lock);
  return bytes;
}

cudaError_t cudaFreeHost(void* pointer) {
  size_t bytes = pinned_block_bytes(pointer);
  release(&pinned_blocks, pointer);
  munmap(pointer, bytes);
  return cudaSuccess;
}

// Whole pages that are pinned are dropped, and then read as zero too.
static void write_zeros(char* start, size_t bytes) {
  size_t page = getpagesize(), head = -(uintptr_t)start % page;
  if (bytes < head + page || !pinned_block_bytes(start)) {
    memset(start, 0, bytes);
    return;
  }
  size_t tail = (bytes - head) % page;
  memset(start, 0, head);
  madvise(start + head, bytes - head - tail, MADV_DONTNEED);
  memset(start + bytes - tail, 0, tail);
}

cudaError_t cudaPointerGetAttributes(
    struct cudaPointerAttributes* attributes,
    const void* pointer) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  pthread_mutex_lock(&memory_lock);
  const Block* block = *find(&device_blocks, pointer);
  if (block) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
    attributes->devicePointer = (void*)pointer;
  } else if (*find(&pinned_blocks, pointer)) {
    attributes->type = cudaMemoryTypeHost;
    attributes->devicePointer = attributes->hostPointer = (void*)pointer;
  }
  pthread_mutex_unlock(&memory_lock);
  return cudaSuccess;
}

// Triton's launchers ask this of each tensor.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr at) {
  struct cudaPointerAttributes attributes;
  cudaPointerGetAttributes(&attributes, (void*)at);
  if (attributes.type == cudaMemoryTypeUnregistered) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  switch (which) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      *(CUdeviceptr*)value = at;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *(int*)value = attributes.device;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(int*)value = attributes.type;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

static bool is_on_device(const void* pointer) {
  return arena && (uintptr_t)pointer - (uintptr_t)arena < ARENA_BYTES;
}

// What is written to a device is lost, and what is read from it is zero.
cudaError_t cudaMemcpy(
    void* target,
    const void* source,
    size_t bytes,
    enum cudaMemcpyKind kind) {
  if (is_on_device(target)) {
    return cudaSuccess;
  }
  if (is_on_device(source)) {
    write_zeros(target, bytes);
  } else {
    memmove(target, source, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(
    void* target,
    const void* source,
    size_t bytes,
    enum cudaMemcpyKind kind,
    cudaStream_t stream) {
  return cudaMemcpy(target, source, bytes, kind);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// Nothing is ever captured.
cudaError_t cudaStreamBeginCapture(
    cudaStream_t stream,
    enum cudaStreamCaptureMode mode) {
  return fail(cudaErrorNotSupported);
}

cudaError_t cudaStreamIsCapturing(
    cudaStream_t stream,
    enum cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// Every kernel takes as long as any other, so tuning keeps its first candidate. The
// time is long, since a benchmark repeats a kernel until it has filled a given time.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  *milliseconds = 50;
  return cudaSuccess;
}

// Kernels

cudaError_t cudaFuncGetAttributes(
    struct cudaFuncAttributes* attributes,
    const void* function) {
  *attributes = (struct cudaFuncAttributes){
      .binaryVersion = capability(),
      .ptxVersion = capability(),
      .maxThreadsPerBlock = MAX_THREADS,
      .numRegs = REGISTERS,
  };
  return cudaSuccess;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction f) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS
      : which == CU_FUNC_ATTRIBUTE_NUM_REGS                 ? REGISTERS
                                                            : 0;
  return CUDA_SUCCESS;
}

// The calls below read few of their arguments, or none. A C caller may pass more than
// a function takes, so they are defined under other names than those of the headers.
#define DEFINE_AS(name, ...)                   \
  int mock_##name(__VA_ARGS__) __asm__(#name); \
  int mock_##name(__VA_ARGS__)

#define MAKES_HANDLE(name)         \
  DEFINE_AS(name, void** handle) { \
    *handle = new_handle();        \
    return 0;                      \
  }

MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cuModuleLoad)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleLoadDataEx)

// Python reads this.
atomic_long mock_gpu_launches;

#define LAUNCHES(name)    \
  DEFINE_AS(name, void) { \
    mock_gpu_launches++;  \
    return 0;             \
  }

LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)

DEFINE_AS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int* blocks) {
  *blocks = 2;
  return 0;
}

DEFINE_AS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks) {
  return mock_cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks);
}

DEFINE_AS(
    cudaStreamGetCaptureInfo,
    void* stream,
    enum cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

DEFINE_AS(
    cublasLtMatmulAlgoGetHeuristic,
    void* handle,
    void* operation,
    void* a,
    void* b,
    void* c,
    void* d,
    void* preference,
    int wanted,
    void* results,
    int* found) {
  *found = 1;
  return 0;
}

void** __cudaRegisterFatBinary(void* binary) {
  static void* handle;
  return &handle;
}

// A library with a runtime of its own linked in, such as cuDNN, must find no driver.
#define FINDS_NO_DEVICE(name)    \
  DEFINE_AS(name, void) {        \
    return CUDA_ERROR_NO_DEVICE; \
  }

#undef cuGetProcAddress // The header renames it to its latest version.
FINDS_NO_DEVICE(cuGetExportTable)
FINDS_NO_DEVICE(cuGetProcAddress)
FINDS_NO_DEVICE(cuGetProcAddress_v2)
