// Stands in for NVIDIA's libraries, so that ORT's CUDA wheels run without a GPU. Kernels do nothing. Copies
// are real, and are logged. The host faults if it touches "device" memory. Functions that are not written
// out here succeed and do nothing; build.py adds them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SPACE (64ULL << 30)
#define MEMORY (16ULL << 30)
#define BAD_PARAMETER 3

// What the tests read: the copies since they last cleared the count, each as its size, negative if outward.
long long copies[1 << 16], copy_count;

static char *device, *behind;  // the addresses that ORT sees, and the bytes behind them
static size_t used;
static __thread int current;

__attribute__((constructor)) static void reserve(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    device = mmap(0, SPACE, PROT_NONE, flags, -1, 0);
    behind = mmap(0, SPACE, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static int on_device(const void *at) { return (char *)at >= device && (char *)at < device + SPACE; }
static void *real(const void *at) { return on_device(at) ? behind + ((char *)at - device) : (void *)at; }

// Two GPUs, of which CUDA_VISIBLE_DEVICES may hide some. Like CUDA, this reads it only once.
static int visible[2], visible_count = -1;

static int look(void) {
    if (visible_count < 0) {
        const char *list = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
        for (visible_count = 0; *list && visible_count < 2; list++)
            if (*list != ',') visible[visible_count++] = *list - '0';
    }
    return visible_count;
}

static int attribute(int which) {
    int capability = atoi(getenv("STANDIN_CAPABILITY") ?: "80");
    switch (which) {
    case 1: return 1024;  // threads in a block
    case 5: return 0x7fffffff;  // blocks in a grid
    case 10: return 32;  // threads in a warp
    case 16: return 108;  // multiprocessors
    case 75: return capability / 10;
    case 76: return capability % 10;
    default: return 65536;
    }
}

// The driver

int cuDeviceGetCount(int *count) { return *count = look(), 0; }
int cuDeviceGet(int *handle, int number) { return *handle = number, 0; }
int cuDeviceGetName(char *name, int size, int handle) { return snprintf(name, size, "stand-in"), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int handle) { return *bytes = MEMORY, 0; }
int cuDeviceGetAttribute(int *value, int which, int handle) { return *value = attribute(which), 0; }
int cuDriverGetVersion(int *version) { return *version = VERSION, 0; }

// The runtime

int cudaGetDeviceCount(int *count) { return *count = look(), 0; }
int cudaGetDevice(int *number) { return *number = current, 0; }
int cudaSetDevice(int number) { return number < look() ? current = number, 0 : 101; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = MEMORY, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = VERSION, 0; }
int cudaDriverGetVersion(int *version) { return *version = VERSION, 0; }
int cudaDeviceGetAttribute(int *value, int which, int number) { return *value = attribute(which), 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { return *count = 2, 0; }
const char *cudaGetErrorString(int error) { return "stand-in"; }
const char *cudaGetErrorName(int error) { return "stand-in"; }
void *__cudaRegisterFatBinary(void *code) { return calloc(1, 64); }

int cudaFuncGetAttributes(int *fields, void *kernel) {
    memset(fields, 0, 56);
    fields[6] = attribute(1), fields[8] = fields[9] = 80;
    return 0;
}

int cudaGetDeviceProperties(char *fields, int number) {
    int is_old = VERSION < 13000;  // the offsets are those of cudaDeviceProp
    memset(fields, 0, is_old ? 728 : 1008);
    strcpy(fields, "stand-in");
    memcpy(fields + 288, (size_t[]){MEMORY, 49152}, 16);
    memcpy(fields + 304, (int[]){65536, 32}, 8);
    memcpy(fields + 320, (int[]){1024, 1024, 1024, 64, 0x7fffffff, 65535, 65535}, 28);
    memcpy(fields + 360, (int[]){attribute(75), attribute(76)}, 8);
    *(int *)(fields + (is_old ? 388 : 384)) = attribute(16);
    *(int *)(fields + (is_old ? 624 : 604)) = 2048;
    return 0;
}

int cudaGetDeviceProperties_v2(char *fields, int number) { return cudaGetDeviceProperties(fields, number); }

int cudaMalloc(void **at, size_t bytes) {
    FILE *log = look() && getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "a") : NULL;
    if (log) fprintf(log, "%d %d\n", getpid(), visible[current]), fclose(log);
    *at = device + __sync_fetch_and_add(&used, (bytes + 8191) / 4096 * 4096);
    return 0;
}

int cudaMallocHost(void **at, size_t bytes) { return posix_memalign(at, 4096, bytes ?: 1); }
int cudaHostAlloc(void **at, size_t bytes, int flags) { return cudaMallocHost(at, bytes); }
int cudaFreeHost(void *at) { return free(at), 0; }
int cudaMemset(void *at, int value, size_t bytes) { return memset(real(at), value, bytes), 0; }
int cudaMemsetAsync(void *at, int value, size_t bytes) { return cudaMemset(at, value, bytes); }

int cudaMemcpy(void *to, const void *from, size_t bytes) {
    if (bytes && on_device(to) != on_device(from))
        copies[copy_count++ % (1 << 16)] = on_device(to) ? bytes : -bytes;
    return memmove(real(to), real(from), bytes), 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaLaunchHostFunc(void *stream, void (*call)(void *), void *argument) { return call(argument), 0; }

// cuDNN. A descriptor is 256 bytes that its Create function has allocated.

typedef struct { int type, rank, sizes[8]; } Shape;
typedef struct { int rank, kernel[8], pads[8], strides[8], dilations[8]; } Window;

size_t cudnnGetVersion(void) { return VERSION < 12000 ? 8900 : 92900; }
size_t cudnnGetCudartVersion(void) { return VERSION; }
const char *cudnnGetErrorString(int error) { return "the stand-in found the sizes wrong"; }

int cudnnSetTensorNdDescriptor(Shape *shape, int type, int rank, const int *sizes) {
    for (int axis = 0; axis < rank; axis++)
        if (axis >= 8 || (shape->sizes[axis] = sizes[axis]) <= 0) return BAD_PARAMETER;
    return shape->type = type, shape->rank = rank, 0;
}

int cudnnGetTensorNdDescriptor(Shape *shape, int most, int *type, int *rank) {
    return *type = shape->type, *rank = shape->rank, 0;
}

int cudnnSetFilterNdDescriptor(Shape *shape, int type, int format, int rank, const int *sizes) {
    return cudnnSetTensorNdDescriptor(shape, type, rank, sizes);
}

int cudnnSetConvolutionNdDescriptor(Window *window, int rank, int *pads, int *strides, int *dilations) {
    for (int axis = 0; axis < (window->rank = rank); axis++) {
        window->pads[axis] = pads[axis], window->strides[axis] = strides[axis];
        window->dilations[axis] = dilations ? dilations[axis] : 1;
    }
    return 0;
}

int cudnnSetPoolingNdDescriptor(Window *window, int mode, int nan, int rank, int *kernel, int *pads, int *strides) {
    memcpy(window->kernel, kernel, rank * sizeof(int));
    return cudnnSetConvolutionNdDescriptor(window, rank, pads, strides, 0);
}

// cuDNN documents this rule for the output's size, which has the same padding at both ends.
static int check(const Shape *x, const int *kernel, const Window *window, const Shape *y) {
    for (int axis = 0; axis < window->rank; axis++) {
        int reach = (kernel[axis] - 1) * window->dilations[axis] + 1;
        if (y->sizes[2 + axis] != 1 + (x->sizes[2 + axis] + 2 * window->pads[axis] - reach) / window->strides[axis])
            return BAD_PARAMETER;
    }
    return 0;
}

#define CONVOLUTION(name, first, second, third) \
    int name(void *handle, void *alpha, Shape *first, void *first_values, Shape *second, void *second_values, \
             Window *window, int algorithm, void *scratch, size_t bytes, void *beta, Shape *third) { \
        return check(x, filter->sizes + 2, window, y); \
    }
CONVOLUTION(cudnnConvolutionForward, x, filter, y)
CONVOLUTION(cudnnConvolutionBackwardData, filter, y, x)
CONVOLUTION(cudnnConvolutionBackwardFilter, x, y, filter)

int cudnnPoolingForward(void *handle, Window *window, void *alpha, Shape *x, void *values, void *beta, Shape *y) {
    return check(x, window->kernel, window, y);
}

#define NO_SCRATCH(name, ...) int name(void *handle, void *a, void *b, void *c, __VA_ARGS__) { return *bytes = 0; }
NO_SCRATCH(cudnnGetReductionWorkspaceSize, size_t *bytes)
NO_SCRATCH(cudnnGetReductionIndicesSize, size_t *bytes)
NO_SCRATCH(cudnnGetConvolutionForwardWorkspaceSize, void *d, int algorithm, size_t *bytes)
NO_SCRATCH(cudnnGetConvolutionBackwardDataWorkspaceSize, void *d, int algorithm, size_t *bytes)
NO_SCRATCH(cudnnGetConvolutionBackwardFilterWorkspaceSize, void *d, int algorithm, size_t *bytes)

#define FIND(name) \
    int name(void *handle, void *a, void *b, void *c, void *d, void *e, void *f, void *g, int most, int *found, \
             void *results) { \
        return *found = 1, memset(results, 0, 48), 0; \
    }
FIND(cudnnFindConvolutionForwardAlgorithmEx)
FIND(cudnnFindConvolutionBackwardDataAlgorithmEx)
FIND(cudnnFindConvolutionBackwardFilterAlgorithmEx)

// cuDNN 9's graphs: every list has one entry, and every number is zero.
int cudnnBackendCreateDescriptor(int type, void **made) { return *made = calloc(1, 256), 0; }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long most, long *count, void *values) {
    enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23, KNOB_CHOICES = 302, KNOB_INFO = 1302 };
    if (count) *count = (type == DESCRIPTOR || type == INT64) && name != KNOB_INFO && name != KNOB_CHOICES;
    if (values && most > 0 && (type == INT64 || type == INT32)) memset(values, 0, type == INT64 ? 8 : 4);
    return 0;
}
