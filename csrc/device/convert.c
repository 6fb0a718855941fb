/* Splitting and joining master weights that are in device memory. */
#include <errno.h>

#include "base/os.h"
#include "base/report.h"
#include "device/device.h"
#include "kernels/kernels.h"

#define ARRAY_COUNT (FO_MASTER + 1)

static size_t element_nbytes(size_t array)
{
    return array == FO_MASTER ? sizeof(float) : sizeof(int16_t);
}

/* Copy a piece's inputs to RAM, or its outputs back. */
static int move_piece(fo_device *device, fo_direction direction, unsigned kernel,
                      const fo_task *whole, const fo_task *piece, const fo_fence *fence,
                      fo_report *report)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < ARRAY_COUNT; i++) {
        bool is_input = (i == FO_MASTER) == (kernel == FO_KERNEL_SPLIT);
        if (is_input != (direction == FO_D2H))
            continue;
        fo_copy copy = {.address =
                            (uintptr_t)whole->arrays[i] + piece->first_index * element_nbytes(i),
                        .host = piece->arrays[i],
                        .nbytes = piece->count * element_nbytes(i),
                        .fence = fence};
        rc = fo_device_copy_now(device, direction, &copy, report);
    }
    return rc;
}

/* For a device without kernels. */
static int convert_in_ram(fo_device *device, unsigned kernel, const fo_task *whole, void *stream,
                          fo_report *report)
{
    size_t most = fo_min(whole->count, FO_CHUNK_COUNT);
    float *buffer = fo_os_calloc(ARRAY_COUNT * most, sizeof *buffer);
    if (!buffer)
        return fo_fail_no_memory(report, "converting master weights");
    fo_task piece = {.arrays = {buffer, buffer + most, buffer + 2 * most}, .dtype = whole->dtype};
    fo_fence fence = {0};
    int rc = fo_fence_record(device, &fence, stream, report);
    for (; rc == 0 && piece.first_index < whole->count; piece.first_index += most) {
        piece.count = fo_min(most, whole->count - piece.first_index);
        rc = move_piece(device, FO_D2H, kernel, whole, &piece, &fence, report);
        FO_IN_DEFAULT_FENV(fo_best_kernels()[kernel](piece));
        if (rc == 0)
            rc = move_piece(device, FO_H2D, kernel, whole, &piece, &fence, report);
    }
    fo_fence_destroy(device, &fence);
    fo_os_free(buffer);
    return rc;
}

static int convert(fo_device *device, unsigned kernel, fo_dtype dtype, uint64_t master,
                   uint64_t weight, uint64_t low, size_t count, void *stream, fo_report *report)
{
    if (!fo_dtype_is_split(dtype))
        return fo_fail(report, -EINVAL, "dtype %d is not split: only 16-bit ones are", dtype);
    if (count == 0)
        return 0;
    fo_task task = {.arrays = {[FO_WEIGHT] = fo_pointer(weight),
                               [FO_LOW] = fo_pointer(low),
                               [FO_MASTER] = fo_pointer(master)},
                    .count = count,
                    .dtype = dtype};
    if (!fo_device_has_kernels(device))
        return convert_in_ram(device, kernel, &task, stream, report);
    return fo_device_launch(device, kernel, &task, stream, report);
}

int fo_device_master_split(fo_device *device, fo_dtype dtype, uint64_t master, uint64_t weight,
                           uint64_t low, size_t count, void *stream, fo_report *report)
{
    return convert(device, FO_KERNEL_SPLIT, dtype, master, weight, low, count, stream, report);
}

int fo_device_master_join(fo_device *device, fo_dtype dtype, uint64_t weight, uint64_t low,
                          uint64_t master, size_t count, void *stream, fo_report *report)
{
    return convert(device, FO_KERNEL_JOIN, dtype, master, weight, low, count, stream, report);
}
