/* Compiles and links only where liburing can be used. Shared by setup.py and the Makefile. */
#include <liburing.h>

int main(void)
{
    struct io_uring ring;
    return io_uring_queue_init(1, &ring, 0);
}
