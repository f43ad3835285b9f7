/* A stand-in for libcuda, written against NVIDIA's cuda.h. It answers from the file `cuda-state`
   beside it: see cuda.py. Device memory is the process's own. It runs no PTX, and in its place has
   a C function for each of the kernels' names.

   Events read a simulated clock, so that speeds do not depend on this machine. Kernels also take
   real time, which a wait spins through as the real driver does. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PRESENT, INIT_ERROR, CONTEXT_ERROR, MODULE_ERROR, LAUNCH_ERROR, CAPABILITY, COMPUTE_MODE, LINK_GB_S,
       FAR_CPU, MEMORY_GB_S, PEER_GB_S, COMPUTE_MS, WRONG, HANG, CRASH, DOES_NOTHING, FIELDS };
/* Where WRONG, HANG and CRASH strike. */
enum { IN_COMPUTE = 1, IN_MEMORY, IN_HOST_COPY, IN_PEER_COPY, IN_INIT };
/* What DOES_NOTHING leaves out. */
enum { KERNELS = 1, COPIES, EVERYTHING };
enum { GPUS = 8, FREE_BYTES = 1 << 20, SMS = 2 };

struct CUctx_st { int gpu, retained, peers; double clock_ms, busy_until_s; };
struct CUevent_st { double at_ms; unsigned flags; };
struct CUmod_st { char *ptx; };
struct CUfunc_st { void (*run)(unsigned threads, unsigned block, void **arguments); };

static volatile long long (*state)[FIELDS];
static unsigned *contexts_for_nvml;
static struct CUctx_st contexts[GPUS];
static CUcontext current;
static int visible, started, host_memory_is_far;
#define VALUE(field) state[current->gpu][field]
#define NEEDS_INIT if (!started) return CUDA_ERROR_NOT_INITIALIZED; \
    if (state[contexts[0].gpu][DOES_NOTHING] == EVERYTHING) return CUDA_SUCCESS
#define NEEDS_CONTEXT NEEDS_INIT; if (!current || !current->retained) return CUDA_ERROR_INVALID_CONTEXT
#define ARGUMENT(type, number) (*(type *)arguments[number])

__attribute__((constructor)) static void map_state(void) {
    Dl_info self;
    char path[4096];
    dladdr(map_state, &self);
    snprintf(path, sizeof path, "%s/cuda-state", dirname(strdup(self.dli_fname)));
    state = mmap(0, sizeof *state * GPUS, PROT_READ, MAP_SHARED, open(path, O_RDONLY), 0);
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void occupy(double seconds) {
    double now = now_s();
    current->busy_until_s = (current->busy_until_s > now ? current->busy_until_s : now) + seconds;
}

static void strike(int gpu, int place, void *memory) {
    while (state[gpu][HANG] == place) usleep(10000);
    if (state[gpu][CRASH] == place) abort();
    if (state[gpu][WRONG] == place) ((uint32_t *)memory)[7] ^= 1 << 9;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAMED(code) case code: *name = #code; return CUDA_SUCCESS
    switch (error) {
        NAMED(CUDA_ERROR_SYSTEM_NOT_READY);
        NAMED(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
        NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
        default: *name = NULL; return CUDA_ERROR_INVALID_VALUE;
    }
}

/* The stand-in for NVML calls its GPUs GPU-0 and so on. The list ends at the first unknown name. */
CUresult cuInit(unsigned flags) {
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    char *names = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "");
    int gpu;
    for (char *name = strtok(names, ","); name; name = strtok(NULL, ",")) {
        if (sscanf(name, "GPU-%d", &gpu) != 1 || !state[gpu][PRESENT]) break;
        strike(gpu, IN_INIT, NULL);
        if (state[gpu][INIT_ERROR]) return state[gpu][INIT_ERROR];
        contexts[visible++].gpu = gpu;
    }
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NOLOAD);
    contexts_for_nvml = nvml ? dlsym(nvml, "stand_in_contexts") : calloc(1, sizeof(unsigned));
    started = visible > 0;
    return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) { NEEDS_INIT; *count = visible; return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    NEEDS_INIT;
    *device = ordinal;
    return ordinal < visible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* The memory is an A100's. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    NEEDS_INIT;
    volatile long long *own = state[contexts[device].gpu];
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = SMS; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: *value = own[COMPUTE_MODE]; break;
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 1215000; break;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = own[CAPABILITY] / 10; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = own[CAPABILITY] % 10; break;
        default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

/* It leaves the file `touched-N` in the folder that STAND_IN_TOUCHED names, if any. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_INIT;
    int gpu = contexts[device].gpu;
    if (state[gpu][CONTEXT_ERROR]) return state[gpu][CONTEXT_ERROR];
    char path[4096];
    if (getenv("STAND_IN_TOUCHED")) {
        snprintf(path, sizeof path, "%s/touched-%d", getenv("STAND_IN_TOUCHED"), gpu);
        close(creat(path, 0644));
    }
    *contexts_for_nvml |= 1 << gpu;
    (*context = contexts + device)->retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    NEEDS_INIT;
    if (!contexts[device].retained--) return CUDA_ERROR_INVALID_CONTEXT;
    *contexts_for_nvml &= ~(1 << contexts[device].gpu);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { NEEDS_INIT; current = context; return CUDA_SUCCESS; }

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    NEEDS_INIT;
    *can = device != peer && state[contexts[device].gpu][PEER_GB_S] && state[contexts[peer].gpu][PEER_GB_S];
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    NEEDS_CONTEXT;
    if (!VALUE(PEER_GB_S) || !state[peer->gpu][PEER_GB_S]) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (current->peers >> peer->gpu & 1) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    current->peers |= 1 << peer->gpu;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    NEEDS_CONTEXT;
    if (!(current->peers >> peer->gpu & 1)) return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    current->peers &= ~(1 << peer->gpu);
    return CUDA_SUCCESS;
}

static void count(unsigned threads, unsigned block, void **arguments) {
    *ARGUMENT(uint64_t *, 0) += threads;
    occupy(3e-6);
}

static void work(unsigned threads, unsigned block, void **arguments) {
    *ARGUMENT(uint64_t *, 0) += threads * ARGUMENT(uint64_t, 1);
    occupy(ARGUMENT(uint64_t, 1) / 1e9);
}

static void fill(unsigned threads, unsigned block, void **arguments) {
    uint32_t *data = ARGUMENT(uint32_t *, 0), words = ARGUMENT(uint32_t, 1);
    for (uint32_t i = 0; i < words; i++) data[i] = i * ARGUMENT(uint32_t, 2) + ARGUMENT(uint32_t, 3);
    /* The fault is in memory that only the largest buffer reaches. */
    if (words * sizeof *data > FREE_BYTES / 4) strike(current->gpu, IN_MEMORY, data);
}

static void check(unsigned threads, unsigned block, void **arguments) {
    uint32_t *data = ARGUMENT(uint32_t *, 0), words = ARGUMENT(uint32_t, 1), right = 0;
    for (uint32_t i = 0; i < words; i++) right += data[i] == i * ARGUMENT(uint32_t, 2) + ARGUMENT(uint32_t, 3);
    *ARGUMENT(uint64_t *, 4) += right;
}

/* The integers' steps are composed by doubling, to spare the tests' CPU. */
static void compute(unsigned threads, unsigned block, void **arguments) {
    uint32_t *out = ARGUMENT(uint32_t *, 0), steps = ARGUMENT(uint32_t, 1);
    uint32_t factor = ARGUMENT(uint32_t, 2), offset = ARGUMENT(uint32_t, 3), all_factor = 1, all_offset = 0;
    for (uint32_t left = steps; left; left >>= 1, offset += offset * factor, factor *= factor)
        if (left & 1) all_factor *= factor, all_offset = all_offset * factor + offset;
    for (uint32_t i = 0; i < threads; i++) {
        union { float value; uint32_t bits; } last = {i % block + 1 + ARGUMENT(float, 4) * steps};
        out[i] = (i * all_factor + all_offset) ^ last.bits;
    }
    strike(current->gpu, IN_COMPUTE, out);
    current->clock_ms += VALUE(COMPUTE_MS);
    occupy(VALUE(COMPUTE_MS) / 1e3);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NEEDS_CONTEXT;
    if (VALUE(MODULE_ERROR)) return VALUE(MODULE_ERROR);
    (*module = malloc(sizeof **module))->ptx = strdup(image);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    NEEDS_CONTEXT;
#define KERNEL(kernel) static struct CUfunc_st kernel##_entry = {kernel}; \
    if (!strcmp(name, #kernel) && strstr(module->ptx, ".entry " #kernel "(")) { *function = &kernel##_entry; return CUDA_SUCCESS; }
    KERNEL(count) KERNEL(work) KERNEL(fill) KERNEL(check) KERNEL(compute)
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void **arguments, void **extra) {
    NEEDS_CONTEXT;
    unsigned grid = grid_x * grid_y * grid_z, block = block_x * block_y * block_z;
    if (!grid || !block || block > 1024 || extra) return CUDA_ERROR_INVALID_VALUE;
    if (VALUE(DOES_NOTHING) != KERNELS) function->run(grid * block, block, arguments);
    return CUDA_SUCCESS;
}

/* A kernel's error shows at the next wait. */
CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_CONTEXT;
    while (current->busy_until_s > now_s()) continue;
    return VALUE(LAUNCH_ERROR);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT;
    (*event = calloc(1, sizeof **event))->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    NEEDS_CONTEXT;
    while (event->flags & CU_EVENT_BLOCKING_SYNC && current->busy_until_s > now_s()) usleep(1000);
    return cuStreamSynchronize(NULL);
}

CUresult cuEventRecord(CUevent event, CUstream stream) { NEEDS_CONTEXT; event->at_ms = current->clock_ms; return CUDA_SUCCESS; }

CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    NEEDS_CONTEXT;
    if (current->busy_until_s > now_s()) return CUDA_ERROR_NOT_READY;
    *ms = end->at_ms - start->at_ms;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total) { NEEDS_CONTEXT; *free_bytes = *total = FREE_BYTES; return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    NEEDS_CONTEXT;
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > FREE_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (CUdeviceptr)memset(malloc(bytes), 0xA5, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { NEEDS_CONTEXT; free((void *)address); return CUDA_SUCCESS; }
CUresult cuMemFreeHost(void *memory) { NEEDS_CONTEXT; free(memory); return CUDA_SUCCESS; }

/* Pinned pages are of the NUMA node of the CPU that asked for them. */
CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    NEEDS_CONTEXT;
    host_memory_is_far = sched_getcpu() == VALUE(FAR_CPU);
    *memory = memset(malloc(bytes), 0x5A, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD32(CUdeviceptr address, unsigned value, size_t words) {
    NEEDS_CONTEXT;
    for (size_t i = 0; i < words; i++) ((uint32_t *)address)[i] = value;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    CUresult error = cuStreamSynchronize(NULL);
    if (!error) memcpy(to, (void *)from, bytes);
    return error;
}

static CUresult copy(void *to, const void *from, size_t bytes, double gb_s, int place) {
    current->clock_ms += bytes / gb_s / 1e6;
    if (VALUE(DOES_NOTHING) == COPIES) return CUDA_SUCCESS;
    memcpy(to, from, bytes);
    if (place) strike(current->gpu, place, to);
    return CUDA_SUCCESS;
}
#define HOST_GB_S (VALUE(LINK_GB_S) * (host_memory_is_far ? 0.8 : 1))

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT;
    return copy((void *)to, from, bytes, HOST_GB_S, IN_HOST_COPY);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT;
    return copy(to, (void *)from, bytes, HOST_GB_S + 1, 0);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT;
    return copy((void *)to, (void *)from, bytes, VALUE(MEMORY_GB_S) / 2.0, 0);
}

/* Without peer access, the copy goes through the host. */
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext receiver, CUdeviceptr from, CUcontext sender, size_t bytes,
                           CUstream stream) {
    NEEDS_CONTEXT;
    long long sent = state[sender->gpu][PEER_GB_S], received = state[receiver->gpu][PEER_GB_S];
    double gb_s = current->peers >> receiver->gpu & 1 ? (sent < received ? sent : received) : VALUE(LINK_GB_S) / 2.0;
    return copy((void *)to, (void *)from, bytes, gb_s, IN_PEER_COPY);
}
