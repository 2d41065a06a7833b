// Needs all that headrace::tcp brings: its headers, Boost's, C++20 and liburing. It makes no node, which is
// most of main.cpp's compile time and does not depend on how the library was obtained.
#include <liburing.h>

#include <headrace/transport/tcp.hpp>

int main() try {
  io_uring_free_probe(io_uring_get_probe());
  return headrace::parse_size("4K") == 4096 ? 0 : 1;
} catch (const headrace::Error&) {
  return 1;
}
