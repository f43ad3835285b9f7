/* A stand-in for libnvidia-ml, which answers from the file `state` beside it. See nvml.py.
   Signatures, layouts and return codes follow nvml.h. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

enum { COUNT, HANG, BUSY, MEMORY, POWER, CLOCK, REASONS, RX, WIDTH, GPM, DRAM, MIG, BAD_NAME, PID,
       EVERY_CALL, HANDLE, BURST, ENCODER, DECODER, TOP_CLOCK, LIMIT, DEFAULT_LIMIT, ECC_MODE, UNCORRECTED,
       UNCORRECTED_EVER, CORRECTED, REMAPPED, REMAP_PENDING, REMAP_FAILED, RETIRED, RETIREMENT_PENDING,
       RECOVERY, SRAM_THRESHOLD, VIRTUALIZATION, MODEL, NVLINKS, NVLINKS_DOWN, NVLINK_REMOTE, XID,
       GENERATION, TOP_GENERATION, FIELDS };
enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, DRIVER_NOT_LOADED = 9,
       TIMEOUT = 10, GPUS = 8 };
typedef unsigned long long u64;

/* A negative value is the error to return. A handle is a GPU's index plus 1; plus 101 for MIG. */
static volatile long long (*state)[FIELDS];
#define VALUE(field) state[gpu - 1][field]
#define FAIL_IF_LOST if (gpu < 100 && VALUE(EVERY_CALL) < 0) return -VALUE(EVERY_CALL)
#define FAIL_BY(field) FAIL_IF_LOST; if (VALUE(field) < 0) return -VALUE(field)
#define GETTER(name, type, field) \
    int nvmlDeviceGet##name(long gpu, type *out) { FAIL_BY(field); *out = VALUE(field); return 0; }
#define CONSTANT(name, value) \
    int nvmlDeviceGet##name(long gpu, unsigned *out) { FAIL_IF_LOST; *out = value; return 0; }

/* It keeps its file open, as the real one does /dev/nvidiactl. */
int nvmlInitWithFlags(unsigned flags) {
    Dl_info self;
    char path[4096];
    dladdr(nvmlInitWithFlags, &self);
    snprintf(path, sizeof path, "%s/state", dirname(strdup(self.dli_fname)));
    int file = open(path, O_RDONLY);
    /* The real one opens this path, wherever it was loaded from. */
    if (file < 0) file = open("/dev/nvidiactl", O_RDONLY | O_DIRECTORY) < 0 ? -1 : open("/dev/nvidiactl/state", O_RDONLY);
    if (file < 0) return DRIVER_NOT_LOADED;
    state = mmap(0, sizeof *state * GPUS, PROT_READ, MAP_SHARED, file, 0);
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = state[0][COUNT]; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return -state[index][HANDLE]; }
CONSTANT(MinorNumber, GPUS - gpu)
CONSTANT(MaxPcieLinkWidth, 16)
CONSTANT(MaxMigDeviceCount, 2)
GETTER(MaxPcieLinkGeneration, unsigned, TOP_GENERATION)
GETTER(CurrPcieLinkGeneration, unsigned, GENERATION)
GETTER(PowerUsage, unsigned, POWER)
GETTER(CurrPcieLinkWidth, unsigned, WIDTH)
GETTER(CurrentClocksThrottleReasons, u64, REASONS)
GETTER(EnforcedPowerLimit, unsigned, LIMIT)
GETTER(PowerManagementDefaultLimit, unsigned, DEFAULT_LIMIT)
GETTER(RetiredPagesPendingStatus, int, RETIREMENT_PENDING)
GETTER(VirtualizationMode, int, VIRTUALIZATION)

#define CODEC(name, field) \
    int nvmlDeviceGet##name##Utilization(long gpu, unsigned *percent, unsigned *period_us) { \
        FAIL_BY(field); *percent = VALUE(field); *period_us = 167000; return 0; }
CODEC(Encoder, ENCODER)
CODEC(Decoder, DECODER)

/* The driver's buffer: samples with CPU timestamps, of which the middle one holds the burst. */
struct sample { u64 time_us; union { double real; unsigned whole; } value; };
int nvmlDeviceGetSamples(long gpu, int kind, u64 seen_us, int *type, unsigned *count, struct sample *out) {
    FAIL_BY(BUSY);
    FAIL_BY(BURST);
    if (kind != 1 || (out && !*count)) return INVALID_ARGUMENT;
    *type = 1;
    if (!out) { *count = 120; return 0; }
    struct timeval now;
    gettimeofday(&now, 0);
    *count = 0;
    for (int age = 2; age >= 0; age--) {
        u64 time_us = now.tv_sec * 1000000ULL + now.tv_usec - age;
        unsigned percent = age == 1 && VALUE(BURST) ? VALUE(BURST) : VALUE(BUSY);
        if (time_us > seen_us) out[(*count)++] = (struct sample){time_us, {.whole = percent}};
    }
    return *count ? 0 : NOT_FOUND;
}

int nvmlDeviceGetTotalEccErrors(long gpu, int uncorrected, int aggregate, u64 *count) {
    FAIL_BY(UNCORRECTED);
    if (VALUE(ECC_MODE) != 1) return NOT_SUPPORTED;
    *count = !uncorrected ? VALUE(CORRECTED) : VALUE(UNCORRECTED) + (aggregate ? VALUE(UNCORRECTED_EVER) : 0);
    return 0;
}

int nvmlDeviceGetRemappedRows(long gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    FAIL_BY(REMAPPED);
    if (VALUE(MIG)) return NOT_SUPPORTED;
    *corrected = 0, *uncorrected = VALUE(REMAPPED), *pending = VALUE(REMAP_PENDING), *failed = VALUE(REMAP_FAILED);
    return 0;
}

/* Half of the pages were retired for each cause. */
int nvmlDeviceGetRetiredPages(long gpu, int double_bit, unsigned *count, u64 *addresses) {
    FAIL_BY(RETIRED);
    unsigned room = *count;
    *count = (VALUE(RETIRED) + double_bit) / 2;
    if (room < *count) return TOO_SMALL;
    for (unsigned page = 0; page < *count; page++) addresses[page] = 0x1000 * (page + 1);
    return 0;
}

struct sram { unsigned version; u64 counts[11]; unsigned threshold_exceeded; };
int nvmlDeviceGetSramEccErrorStatus(long gpu, struct sram *status) {
    FAIL_BY(SRAM_THRESHOLD);
    if (status->version != (sizeof *status | 1 << 24)) return 25;
    status->threshold_exceeded = VALUE(SRAM_THRESHOLD);
    return 0;
}

/* The call succeeds, and each field has a return code of its own. */
struct field { unsigned id, scope; long long time_us, latency_us; int type, error; u64 value; };
int nvmlDeviceGetFieldValues(long gpu, int count, struct field *fields) {
    FAIL_IF_LOST;
    for (struct field *f = fields; f < fields + count; f++) {
        long long value = f->id == 230 ? VALUE(RECOVERY) : -INVALID_ARGUMENT;
        f->type = 1, f->error = value < 0 ? -value : 0, f->value = value < 0 ? 0xdead : value;
    }
    return 0;
}

/* A link past the GPU's last is an invalid argument. NVLINKS_DOWN has a bit for each link. */
#define FAIL_BY_LINK FAIL_BY(NVLINKS); if (link >= VALUE(NVLINKS)) return INVALID_ARGUMENT
int nvmlDeviceGetNvLinkState(long gpu, unsigned link, int *active) {
    FAIL_BY_LINK;
    *active = !(VALUE(NVLINKS_DOWN) >> link & 1);
    return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(long gpu, unsigned link, int *type) {
    FAIL_BY_LINK;
    FAIL_BY(NVLINK_REMOTE);
    *type = VALUE(NVLINKS_DOWN) >> link & 1 ? 0xFF : VALUE(NVLINK_REMOTE);
    return 0;
}

int nvmlDeviceGetMigMode(long gpu, unsigned *current, unsigned *pending) {
    FAIL_IF_LOST;
    *current = *pending = VALUE(MIG);
    return 0;
}

int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) {
    FAIL_IF_LOST;
    snprintf(text, size, gpu > 100 ? "MIG-%ld" : "GPU-%ld", gpu % 100 - 1);
    return 0;
}

int nvmlDeviceGetName(long gpu, char *text, unsigned size) {
    FAIL_IF_LOST;
    snprintf(text, size, VALUE(BAD_NAME) ? "Stand-in \xf8\x95" : VALUE(MODEL) ? "Other" : "Stand-in \"GPU\"");
    return 0;
}

int nvmlDeviceGetPciInfo_v3(long gpu, char *info) {
    FAIL_IF_LOST;
    sprintf(info + 36, "00000000:%02lX:00.0", 0xC0 + gpu);
    return 0;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long gpu, unsigned index, long *part) {
    *part = gpu + 100;
    return VALUE(MIG) && index == 0 ? 0 : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) {
    while (VALUE(HANG)) usleep(10000);
    FAIL_BY(BUSY);
    rates[0] = VALUE(BUSY);
    rates[1] = VALUE(DRAM) < 0 ? 0 : VALUE(DRAM);
    return 0;
}

int nvmlDeviceGetMemoryInfo(long gpu, u64 *bytes) {
    FAIL_BY(MEMORY);
    bytes[0] = 80ULL << 30;
    bytes[2] = VALUE(MEMORY) << 20;
    return 0;
}

int nvmlDeviceGetClockInfo(long gpu, int kind, unsigned *mhz) { FAIL_BY(CLOCK); *mhz = VALUE(CLOCK); return 0; }
int nvmlDeviceGetMaxClockInfo(long gpu, int kind, unsigned *mhz) { FAIL_BY(TOP_CLOCK); *mhz = VALUE(TOP_CLOCK); return 0; }

int nvmlDeviceGetPcieThroughput(long gpu, int receive, unsigned *kib_s) {
    FAIL_IF_LOST;
    usleep(20000);
    *kib_s = receive ? VALUE(RX) << 10 : 0;
    return 0;
}

/* The stand-in for libcuda sets this bit for each GPU on which the process has a context. */
unsigned stand_in_contexts;

struct process { unsigned pid; u64 bytes; unsigned instance, part; };
int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, struct process *out) {
    FAIL_BY(PID);
    unsigned room = *count, own = stand_in_contexts >> (gpu - 1) & 1, other = VALUE(PID) > 0;
    *count = own + other;
    if (*count > room) return TOO_SMALL;
    if (own) *out++ = (struct process){getpid(), 1 << 20};
    if (other) *out = (struct process){VALUE(PID), VALUE(MEMORY) << 20};
    return 0;
}

/* A set holds one GPU. XID is raised once, after the process has made a context. */
struct event { long gpu; u64 type, data; unsigned instance, part; };
int nvmlEventSetCreate(long **set) { *set = calloc(1, sizeof **set); return 0; }
int nvmlDeviceRegisterEvents(long gpu, u64 types, long *set) { FAIL_BY(XID); *set = types & 8 ? gpu : 0; return 0; }
int nvmlEventSetWait_v2(long *set, struct event *event, unsigned timeout_ms) {
    long gpu = *set;
    if (!gpu || !VALUE(XID) || !stand_in_contexts) return TIMEOUT;
    *event = (struct event){gpu, 8, VALUE(XID)};
    *set = 0;
    return 0;
}

struct metric { unsigned id; int error; double value; char *names[3]; };
struct query { unsigned version, count; long *earlier, *later; struct metric metrics[]; };

int nvmlGpmQueryDeviceSupport(long gpu, unsigned *support) { support[1] = VALUE(GPM); return 0; }
int nvmlGpmSampleAlloc(long **sample) { static long all[4 * GPUS], used; *sample = all + 2 * used++; return 0; }
int nvmlGpmSampleGet(long gpu, long *sample) { static long clock; FAIL_IF_LOST; sample[0] = gpu; sample[1] = ++clock; return 0; }

int nvmlGpmMetricsGet(struct query *query) {
    long gpu = query->later[0];
    if (query->version != 1 || query->earlier[0] != gpu || query->earlier[1] >= query->later[1]) return 2;
    for (struct metric *m = query->metrics; m < query->metrics + query->count; m++) {
        m->value = m->id == 2 ? VALUE(BUSY) : m->id == 10 ? VALUE(DRAM) : m->id == 21 ? VALUE(RX) : 0;
        m->error = m->value < 0 ? NOT_SUPPORTED : 0;
    }
    return 0;
}
