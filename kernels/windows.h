// Windows that slide over a batch of images, whose axes are batch, height, width and channels.
#pragma once

#include "operators.h"

typedef struct {
    Index size, outputs, kernel, stride, dilation, pad;  // `pad` is before the first pixel
} Sliding;

typedef struct {
    const float *images;
    Index count, channels;
    Sliding down, across;
} Windows;

INLINE Index extent(Sliding s) { return (s.kernel - 1) * s.dilation + 1; }
INLINE Index taps(const Windows *w) { return w->down.kernel * w->across.kernel; }

INLINE Windows windows_over(Call *call, Tensor x, const Index kernel[2], const Attributes *a) {
    enum { LIMIT = 4096 };  // so that no size overflows
    require(call, x.rank == 4 && x.shape[1] && x.shape[2] && x.shape[3],
            "the input is not a batch of images");
    Sliding axes[2];
    for (int at = 0; at < 2; at++) {
        Sliding s = {x.shape[1 + at], 0, kernel[at], a->strides[at], a->dilations[at], a->pads[at]};
        Index after = a->pads[2 + at],
              largest = most(most(s.kernel, s.stride), most(s.dilation, most(s.pad, after)));
        bool is_valid = least(s.kernel, least(s.stride, s.dilation)) > 0 && least(s.pad, after) >= 0;
        require(call, is_valid && largest <= LIMIT, "a kernel size, stride, dilation or pad is out of range");
        require(call, s.size + s.pad + after >= extent(s), "the image is smaller than the kernel");
        s.outputs = (s.size + s.pad + after - extent(s)) / s.stride + 1;
        axes[at] = s;
    }
    return (Windows){x.data, x.shape[0], x.shape[3], axes[0], axes[1]};
}

// The shape of a result with a pixel for each window.
INLINE Tensor per_window(const Windows *w, Index channels) {
    return (Tensor){4, {w->count, w->down.outputs, w->across.outputs, channels}};
}

// Winograd's method, for 3×3 kernels with a stride of one. Kernels are [outputs, inputs, 3, 3], and with
// `adjoint`, the first two axes trade places and each kernel is turned round.
bool winograd_pays(const Windows *x, Index outputs);
void winograd(Call *call, const Windows *x, const float *kernels, bool adjoint, Index outputs,
              const float *bias, bool relu, float *y);
void winograd_weight_gradient(Call *call, const Windows *x, const float *g, Index outputs, float *result);
