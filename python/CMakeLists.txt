cmake_minimum_required(VERSION 3.22)
project(headrace_pytorch LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_include())"
                OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# A conda environment's DLPack is newer than the system's, and has versioned capsules.
find_path(HEADRACE_DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${Python_INCLUDE_DIRS}/..)

# With the settings of the other programs, ccache compiles the library once for them and for the module.
include(../cmake/Programs.cmake)
add_subdirectory(.. headrace)
if(NOT TARGET headrace::tcp OR NOT TARGET headrace::dlpack OR NOT TARGET headrace::auth)
  message(FATAL_ERROR "The module needs liburing-dev, libdlpack-dev and libssl-dev")
endif()

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
Python_add_library(_native MODULE WITH_SOABI ${sources})
target_include_directories(_native SYSTEM PRIVATE ${pybind11_include})
target_link_libraries(_native PRIVATE headrace::feed headrace::tcp headrace::dlpack headrace::auth
                                             headrace::separate headrace_warnings)
target_compile_definitions(_native PRIVATE NDEBUG)
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden)
if(TARGET headrace::cuda)
  target_link_libraries(_native PRIVATE headrace::cuda)
  target_compile_definitions(_native PRIVATE HEADRACE_FEED_CUDA)
endif()
