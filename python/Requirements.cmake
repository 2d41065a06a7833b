# Checks what the module cannot be built without. One message names all that is missing, since each try of
# `pip install` takes a while.

set(missing "")
set(apt_packages "")
set(conda_packages "")

macro(lacks what apt conda)
  list(APPEND missing "${what}")
  list(APPEND apt_packages ${apt})
  list(APPEND conda_packages ${conda})
endmacro()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  lacks("GCC 12 or later (this is ${CMAKE_CXX_COMPILER_VERSION}; name another with CXX=g++-12)" g++-12 gxx)
endif()

find_package(Boost 1.74 CONFIG QUIET)
if(NOT Boost_FOUND)
  lacks("the headers of Boost 1.74 or later" libboost-dev libboost-devel)
endif()

# These are the variables of cmake/headraceBackends.cmake, which then uses what is found here.
find_path(HEADRACE_TCP_INCLUDE_DIR liburing.h)
if(NOT HEADRACE_TCP_INCLUDE_DIR)
  lacks(liburing.h liburing-dev liburing)
endif()

find_path(HEADRACE_AUTH_INCLUDE_DIR openssl/hmac.h)
if(NOT HEADRACE_AUTH_INCLUDE_DIR)
  lacks(openssl/hmac.h libssl-dev openssl)
endif()

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  lacks("Python 3.10 or later with its headers" python3-dev python)
endif()

# A conda environment's DLPack is newer than the system's, and has versioned capsules.
find_path(HEADRACE_DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${Python_INCLUDE_DIRS}/..)
if(NOT HEADRACE_DLPACK_INCLUDE_DIR)
  lacks(dlpack/dlpack.h libdlpack-dev dlpack)
endif()

if(missing)
  list(JOIN missing ", " missing)
  list(JOIN apt_packages " " apt_packages)
  list(JOIN conda_packages " " conda_packages)
  message(FATAL_ERROR "headrace cannot be built without ${missing}. Run one of these:\n"
                      "  apt-get install ${apt_packages}\n"
                      "  conda install -c conda-forge ${conda_packages}\n")
endif()

execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_include())"
                OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT pybind11_include)
  message(FATAL_ERROR "headrace cannot be built without pybind11: install it for ${Python_EXECUTABLE}.")
endif()
