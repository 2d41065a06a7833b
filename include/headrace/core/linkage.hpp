#pragma once

// HEADRACE_CALL marks the definition of a function that users' files only declare when they are built with
// HEADRACE_SEPARATE_COMPILATION. The library's own file then emits it whether or not that file uses it. It
// stays inline, so that a program may also hold files that were built with the headers alone. It must not
// mark a constructor that users' files call, since Clang emits only the variant for base classes.
#ifdef HEADRACE_SEPARATE_COMPILATION
#define HEADRACE_CALL [[gnu::used]] inline
#else
#define HEADRACE_CALL inline
#endif
