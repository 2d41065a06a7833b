# Compiles .cu files by custom commands, since enabling the CUDA language adds seconds to each configuration.

# Sets `why_not` to the reason that nvcc cannot be used, or to nothing.
function(headrace_find_nvcc why_not)
  set(${why_not} "" PARENT_SCOPE)
  if(NOT headrace_cuda_FOUND)
    set(${why_not} "the CUDA headers are missing" PARENT_SCOPE)
    return()
  endif()
  # Each nvcc takes only a few versions of Clang, and has no sanitizers.
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(${why_not} "nvcc is used only with GCC" PARENT_SCOPE)
    return()
  endif()

  get_filename_component(toolkit ${HEADRACE_CUDA_INCLUDE_DIR} DIRECTORY)
  find_program(HEADRACE_NVCC nvcc HINTS ${toolkit}/bin)
  find_library(HEADRACE_CUDART_LIBRARY NAMES cudart_static cudart HINTS ${toolkit}/lib64 ${toolkit}/lib)
  if(NOT HEADRACE_NVCC OR NOT HEADRACE_CUDART_LIBRARY)
    set(${why_not} "nvcc or the CUDA runtime is missing" PARENT_SCOPE)
    return()
  endif()

  # nvcc looks for its parts beside the path that it was called by.
  file(REAL_PATH ${HEADRACE_NVCC} nvcc)
  set(nvcc ${nvcc} -std=c++20 -ccbin ${CMAKE_CXX_COMPILER})
  # A toolkit too old for C++20, for this GCC or for this C library must not stop the rest of the build.
  if(NOT "${HEADRACE_NVCC_COMMAND}" STREQUAL "${nvcc}")
    execute_process(COMMAND ${nvcc} -x cu -ptx /dev/null -o ${CMAKE_CURRENT_BINARY_DIR}/probe.ptx
                    RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
    if(NOT status EQUAL 0)
      string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" error "${errors}")
      set(${why_not} "nvcc cannot compile C++20 here: ${error}" PARENT_SCOPE)
      return()
    endif()
    set(HEADRACE_NVCC_COMMAND "${nvcc}" CACHE INTERNAL "A command that is known to work")
  endif()
endfunction()

# Further arguments are flags for nvcc.
function(headrace_add_nvcc_object object source)
  set(includes -I${PROJECT_SOURCE_DIR}/include)
  get_target_property(boost Boost::headers INTERFACE_INCLUDE_DIRECTORIES)
  foreach(directory IN LISTS boost HEADRACE_TCP_INCLUDE_DIR HEADRACE_RDMA_INCLUDE_DIR HEADRACE_FABRIC_INCLUDE_DIR
                             HEADRACE_DLPACK_INCLUDE_DIR)
    # Naming one of the compiler's own directories would break its #include_next.
    if(directory AND NOT directory IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
      list(APPEND includes -isystem ${directory})
    endif()
  endforeach()
  # One pass of the front end serves all of these, and newer GPUs compile the PTX.
  set(gpus -arch=compute_75 -code=compute_75,sm_75,sm_80,sm_90)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
                     COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${HEADRACE_NVCC_COMMAND} ${includes} ${gpus} ${ARGN}
                             -Werror all-warnings -Xcompiler -Wall,-Wextra,-Wconversion,-Werror
                             -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object})
endfunction()
