# This selects the build of the library that the Python module also links.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Beside the tests, the examples are built to be checked; optimising their own files would double their time.
# ./dev demo has a build of its own.
if(HEADRACE_BUILD_TESTS)
  add_compile_options(-O0)
endif()

add_executable(hello hello.cpp)
add_executable(coroutines coroutines.cpp)
add_executable(stream_files stream_files/main.cpp)
foreach(example hello coroutines stream_files)
  target_link_libraries(${example} PRIVATE headrace::tcp headrace::separate headrace_warnings)
endforeach()

add_executable(kv_cache kv_cache/main.cpp)
target_link_libraries(kv_cache PRIVATE headrace::engine headrace::tcp headrace::separate headrace_warnings)

include(Nvcc.cmake)
headrace_find_nvcc(no_nvcc)
if(no_nvcc)
  message(STATUS "The example cuda_kernel is not built: ${no_nvcc}")
else()
  set(flags "")
  if(HEADRACE_BUILD_TESTS)
    set(flags -include ${CMAKE_CURRENT_SOURCE_DIR}/tests/public_headers.hpp
              -DWITH_RDMA=$<BOOL:${headrace_rdma_FOUND}> -DWITH_FABRIC=$<BOOL:${headrace_fabric_FOUND}>
              -DWITH_DLPACK=$<BOOL:${headrace_dlpack_FOUND}>)
  endif()
  # It uses the headers alone, to show that nvcc accepts them.
  headrace_add_nvcc_object(cuda_kernel.o cuda_kernel.cu ${flags})
  add_executable(cuda_kernel cuda_kernel.o)
  set_target_properties(cuda_kernel PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(cuda_kernel PRIVATE ${HEADRACE_CUDART_LIBRARY} headrace::cuda headrace::tcp rt)
endif()

if(HEADRACE_BUILD_TESTS)
  foreach(class Hello Coroutines KvCache StreamFiles)
    headrace_add_program_test(tests/examples_test.py ${class})
  endforeach()

  if(no_nvcc)
    add_test(NAME examples_test.CudaKernel COMMAND ${CMAKE_COMMAND} -E echo "SKIPPED: cuda_kernel: ${no_nvcc}")
  else()
    headrace_add_program_test(tests/examples_test.py CudaKernel)
    headrace_add_program_test(tests/examples_test.py CudaKernelWithoutDriver)
  endif()
  set_tests_properties(examples_test.CudaKernel PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED: ")
endif()

add_executable(feed_files feed_files/main.cpp)
target_link_libraries(feed_files PRIVATE headrace::tcp headrace::separate headrace_warnings)

if(HEADRACE_BUILD_TESTS)
  headrace_add_program_test(tests/feed_files_test.py FeedFiles)
  include(Samples.cmake)
endif()
