# The optional back ends. The source tree and the installed package both read this file, so a vendor's
# library is looked up where the user builds, whatever the machine that installed the headers had.

# Defines headrace::<name> if the vendor's header and libraries are found, and sets headrace_<name>_FOUND.
# Otherwise headrace_<name>_MISSING gives the cause and the remedy.
function(_headrace_backend name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;PACKAGE" "LIBRARIES;HINTS;LINK")
  string(TOUPPER "HEADRACE_${name}_INCLUDE_DIR" include_dir)
  set(absent "")
  set(libraries "")

  find_path(${include_dir} ${arg_HEADER} HINTS ${arg_HINTS})
  mark_as_advanced(${include_dir})
  if(NOT ${include_dir})
    list(APPEND absent ${arg_HEADER})
  endif()
  foreach(library IN LISTS arg_LIBRARIES)
    string(TOUPPER "HEADRACE_${library}_LIBRARY" path)
    find_library(${path} ${library} HINTS ${arg_HINTS})
    mark_as_advanced(${path})
    if(${path})
      list(APPEND libraries "${${path}}")
    else()
      list(APPEND absent lib${library})
    endif()
  endforeach()

  set(headrace_BACKENDS ${headrace_BACKENDS} ${name} PARENT_SCOPE)
  if(absent)
    list(JOIN absent " or " absent)
    set(headrace_${name}_FOUND FALSE PARENT_SCOPE)
    set(headrace_${name}_MISSING
        "headrace::${name} is not available: cannot find ${absent}. Install ${arg_PACKAGE}, or add its prefix to CMAKE_PREFIX_PATH."
        PARENT_SCOPE)
    return()
  endif()

  set(headrace_${name}_FOUND TRUE PARENT_SCOPE)
  if(TARGET headrace::${name})
    return()
  endif()
  # The back end must be visible wherever the core is: everywhere after add_subdirectory, and in the
  # calling directory after find_package.
  get_target_property(installed headrace::headrace IMPORTED)
  if(installed)
    add_library(headrace::${name} INTERFACE IMPORTED)
  else()
    add_library(headrace::${name} INTERFACE IMPORTED GLOBAL)
  endif()
  target_include_directories(headrace::${name} INTERFACE "${${include_dir}}")
  target_link_libraries(headrace::${name} INTERFACE headrace::headrace ${libraries} ${arg_LINK})
  # The macro tells separate.cpp, and the property tells headrace::separate, which parts a target needs.
  string(TOUPPER HEADRACE_WITH_${name} macro)
  target_compile_definitions(headrace::${name} INTERFACE ${macro})
  set_target_properties(headrace::${name} PROPERTIES INTERFACE_${macro} ON COMPATIBLE_INTERFACE_BOOL ${macro})
endfunction()

set(headrace_BACKENDS "")
_headrace_backend(tcp HEADER liburing.h LIBRARIES uring PACKAGE liburing-dev)
_headrace_backend(rdma HEADER rdma/rdma_cma.h LIBRARIES ibverbs rdmacm PACKAGE "libibverbs-dev and librdmacm-dev")
# libfabric is loaded at run time, so only its headers are needed.
_headrace_backend(fabric HEADER rdma/fi_rma.h LINK ${CMAKE_DL_LIBS} PACKAGE libfabric-dev)
# DPDK's own flags would force a -march and an include on the user. Its headers need only SSSE3.
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(_headrace_dpdk QUIET libdpdk)
endif()
_headrace_backend(dpdk HEADER rte_ethdev.h HINTS ${_headrace_dpdk_INCLUDE_DIRS} ${_headrace_dpdk_LIBRARY_DIRS}
                  LIBRARIES rte_ethdev rte_mbuf rte_mempool rte_ring rte_eal PACKAGE "libdpdk-dev and pkg-config")
if(headrace_dpdk_FOUND)
  set_property(TARGET headrace::dpdk APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES ${_headrace_dpdk_INCLUDE_DIRS})
  # The log left the EAL's library in DPDK 23.11. Only one that lies beside this EAL belongs to it.
  string(REGEX REPLACE "rte_eal([^/]*)$" "rte_log\\1" _headrace_dpdk_log "${HEADRACE_RTE_EAL_LIBRARY}")
  if(EXISTS "${_headrace_dpdk_log}")
    set_property(TARGET headrace::dpdk APPEND PROPERTY INTERFACE_LINK_LIBRARIES "${_headrace_dpdk_log}")
  endif()
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set_property(TARGET headrace::dpdk PROPERTY INTERFACE_COMPILE_OPTIONS -mssse3)
  endif()
endif()
# The driver is loaded at run time, so only the toolkit's headers are needed.
set(_headrace_cuda_roots ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
list(TRANSFORM _headrace_cuda_roots APPEND /include)
_headrace_backend(cuda HEADER cudaTypedefs.h HINTS ${_headrace_cuda_roots} LINK ${CMAKE_DL_LIBS}
                  PACKAGE "the headers of CUDA 11.7 or later")
_headrace_backend(auth HEADER openssl/hmac.h LIBRARIES crypto PACKAGE libssl-dev)
_headrace_backend(dlpack HEADER dlpack/dlpack.h PACKAGE libdlpack-dev)
