# The module headrace._native. pyproject.toml builds it from here.
cmake_minimum_required(VERSION 3.22)
project(headrace_python LANGUAGES CXX)

if(SKBUILD)
  set(by_hand OFF)
else()
  set(by_hand ON)
endif()
option(HEADRACE_DEVELOPER "Make warnings errors, and share objects with the other builds through ccache" ${by_hand})

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# The library is tested and measured at this level. A value of the user's own is kept.
if(CMAKE_CXX_FLAGS_RELEASE STREQUAL "-O3 -DNDEBUG")
  set(CMAKE_CXX_FLAGS_RELEASE -O2)
endif()

# An activated conda environment comes before the system, as its libraries do when its Python runs.
list(APPEND CMAKE_PREFIX_PATH $ENV{CONDA_PREFIX})
include(Requirements.cmake)

# Few hosts have liburing, so a wheel carries its own where the archive can be part of a shared object.
find_library(HEADRACE_URING_ARCHIVE liburing.a PATHS ${HEADRACE_TCP_INCLUDE_DIR}/.. NO_DEFAULT_PATH
             PATH_SUFFIXES lib/${CMAKE_LIBRARY_ARCHITECTURE} lib64 lib)
if(HEADRACE_URING_ARCHIVE)
  include(CheckLinkerFlag)
  check_linker_flag(CXX "-shared;-Wl,--whole-archive,${HEADRACE_URING_ARCHIVE},--no-whole-archive,--exclude-libs,ALL"
                    HEADRACE_URING_ARCHIVE_LINKS)
  if(HEADRACE_URING_ARCHIVE_LINKS)
    set(HEADRACE_URING_LIBRARY ${HEADRACE_URING_ARCHIVE})
  endif()
endif()

if(HEADRACE_DEVELOPER)
  include(../cmake/Programs.cmake)
endif()
add_subdirectory(.. library)
get_directory_property(version DIRECTORY .. DEFINITION PROJECT_VERSION)

# The files that read no header of Python's are compiled alike for every Python, so ccache has them once.
set(bench ${PROJECT_SOURCE_DIR}/../bench)
add_library(native_plain OBJECT native/node.cpp ${bench}/common/checks.cpp ${bench}/common/pattern.cpp)
set_target_properties(native_plain PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(native_plain PUBLIC headrace::feed headrace::engine headrace::tcp headrace::auth
                                          headrace::separate $<TARGET_NAME_IF_EXISTS:headrace_warnings>)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} native/*.cpp)
list(REMOVE_ITEM sources native/node.cpp native/verbs.cpp)
Python_add_library(_native MODULE WITH_SOABI ${sources})
target_include_directories(_native SYSTEM PRIVATE ${pybind11_include})
target_link_libraries(_native PRIVATE native_plain headrace::dlpack)
target_compile_definitions(_native PRIVATE NDEBUG HEADRACE_VERSION="${version}")
target_include_directories(_native PRIVATE ${bench})
# verbs.cpp defines all that the module calls of the RDMA libraries, so the linker drops them.
target_link_options(_native PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)

if(TARGET headrace::rdma)
  target_sources(native_plain PRIVATE native/verbs.cpp)
  target_link_libraries(native_plain PUBLIC headrace::rdma)
endif()
target_link_libraries(native_plain PUBLIC $<TARGET_NAME_IF_EXISTS:headrace::fabric>)
if(TARGET headrace::cuda)
  target_sources(native_plain PRIVATE ${bench}/common/gpu.cpp)
  target_link_libraries(native_plain PUBLIC headrace::cuda)
  target_compile_definitions(_native PRIVATE HEADRACE_FEED_CUDA)
else()
  target_sources(native_plain PRIVATE ${bench}/common/no_gpu.cpp)
endif()
option(HEADRACE_QUICK_BINDINGS "Compile the bindings as one file and unoptimised, for tests alone" OFF)
if(HEADRACE_QUICK_BINDINGS)
  set_target_properties(_native PROPERTIES UNITY_BUILD ON)
  target_compile_options(_native PRIVATE -O0)
endif()
if(HEADRACE_DEVELOPER)
  headrace_share_module_objects(native_plain _native)
endif()

install(TARGETS _native DESTINATION headrace)
install(DIRECTORY ../include/headrace DESTINATION headrace/include)
