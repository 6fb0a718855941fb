#include "machine.h"

#ifdef FO_HAVE_LIBURING
#include <liburing.h>
#endif

#include "check.h"

fo_workers *start_workers(unsigned count)
{
    fo_topology topology;
    fo_workers *workers = NULL;
    CHECK_OK(fo_topology_detect(&topology, NULL));
    CHECK_OK(fo_workers_create(&workers, &topology, count, NULL));
    return workers;
}

fo_pool *make_pool(size_t nbytes)
{
    fo_workers *workers = start_workers(1);
    fo_pool *pool = NULL;
    CHECK_OK(fo_pool_create(&pool, nbytes, FO_ANY_NODE, workers, NULL));
    fo_workers_destroy(workers);
    return pool;
}

fo_device *open_device(int ordinal)
{
    fo_report report = {0};
    fo_device *device = NULL;
    CHECK_THAT(fo_device_open(&device, ordinal, &report) == 0, "%s", report.error);
    return device;
}

/* The kernel is asked directly, so that a fault in the core cannot pass for a skip. */
bool have_io_uring(void)
{
#ifdef FO_HAVE_LIBURING
    struct io_uring ring;
    struct io_uring_params params = {0};
    if (io_uring_queue_init_params(1, &ring, &params) == 0) {
        io_uring_queue_exit(&ring);
        if (params.features & IORING_FEAT_RW_CUR_POS) /* Linux 5.6. */
            return true;
    }
#endif
    REPORT_SKIP("io_uring is not available");
    return false;
}

void for_each_backend(void (*test)(fo_io_backend backend))
{
    test(FO_IO_THREADS);
    if (have_io_uring())
        test(FO_IO_URING);
}
