// Boost.Lockfree's free list reads the link of a node that another thread may have just taken, and throws
// the value away when its tagged compare-and-swap fails. Only that file is excused: a race on what the
// stack carries has no frame there, and is still reported.
// NOLINTNEXTLINE(readability-identifier-naming): ThreadSanitizer looks for this name
extern "C" const char* __tsan_default_suppressions() { return "race:boost/lockfree/detail/freelist.hpp\n"; }
