# Registers a test that says why some of the CUDA tests were not built.
function(headrace_add_unbuilt_test name reason)
  add_test(NAME cuda.${name} COMMAND ${CMAKE_COMMAND} -E echo "SKIPPED: cuda.${name}: ${reason}")
  set_tests_properties(cuda.${name} PROPERTIES LABELS cuda SKIP_REGULAR_EXPRESSION SKIPPED)
endfunction()

if(NOT headrace_cuda_FOUND)
  add_library(cuda_access OBJECT harness/absent.cpp)
  target_link_libraries(cuda_access PUBLIC test_support)
  headrace_add_unbuilt_test(unbuilt "${headrace_cuda_MISSING}")
  return()
endif()

add_subdirectory(driver)

add_library(cuda_access OBJECT harness/driver.cpp)
target_link_libraries(cuda_access PUBLIC test_support headrace::cuda)

add_library(cuda_cases OBJECT harness/cases.cpp)
target_link_libraries(cuda_cases PUBLIC cuda_access)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(NOT headrace_dlpack_FOUND)
  list(FILTER sources EXCLUDE REGEX "/dlpack.cpp$")
  headrace_add_unbuilt_test(dlpack "${headrace_dlpack_MISSING}")
endif()
add_executable(cuda_tests ${sources} harness/kernel.cpp)
target_link_libraries(cuda_tests PRIVATE cuda_access cuda_cases $<TARGET_NAME_IF_EXISTS:headrace::dlpack>)
add_dependencies(cuda_tests cuda_stand_in)
target_link_options(cuda_tests PRIVATE LINKER:--wrap=dlopen)
headrace_add_topics(cuda_tests cuda SOURCES ${sources} LABELS cuda ENVIRONMENT ${on_stand_in})

# The kernel is compiled in as text, so that the program needs no file beside it.
set(kernel ${CMAKE_CURRENT_SOURCE_DIR}/count_differences.ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel})
file(READ ${kernel} ptx)
file(CONFIGURE OUTPUT count_differences.inc CONTENT "R\"ptx(@ptx@)ptx\"\n" @ONLY)
target_include_directories(cuda_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

find_program(HEADRACE_PTXAS ptxas HINTS ${HEADRACE_CUDA_INCLUDE_DIR}/../bin)
mark_as_advanced(HEADRACE_PTXAS)
if(HEADRACE_PTXAS)
  add_test(NAME cuda.ptx COMMAND ${HEADRACE_PTXAS} --warning-as-error -arch=sm_75 ${kernel} -o kernel.cubin)
  set_tests_properties(cuda.ptx PROPERTIES LABELS cuda)
else()
  headrace_add_unbuilt_test(ptx "there is no ptxas to check the kernel with")
endif()
