# CUDA's headers suit every toolchain, so they are looked for outside its root. /usr/include is left out, since it
# would bring this machine's C library with it.
find_path(HEADRACE_CUDA_INCLUDE_DIR cudaTypedefs.h NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH PATH_SUFFIXES include
          PATHS ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)
