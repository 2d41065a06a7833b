# Debian's cross-compiler, with the arm64 libraries that fetch-arm64 has unpacked into HEADRACE_PREFIX.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES HEADRACE_PREFIX)

# Of Boost, Catch2, CLI11 and CUDA only headers are needed, so this machine's own will do.
set(CMAKE_FIND_ROOT_PATH ${HEADRACE_PREFIX})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
file(GLOB Boost_DIR /usr/lib/*/cmake/Boost-*)
set(HEADRACE_CLI11_INCLUDE_DIR /usr/include)
include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${HEADRACE_PREFIX}/usr/include/aarch64-linux-gnu)

set(libraries /usr/aarch64-linux-gnu/lib:${HEADRACE_PREFIX}/usr/lib/aarch64-linux-gnu:${HEADRACE_PREFIX}/lib/aarch64-linux-gnu)
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,-rpath-link,${libraries})

# ctest puts this before each program, so the kernel needs no binfmt handler. qemu's default processor has pointer
# authentication, which is slow to emulate.
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH=${libraries})
