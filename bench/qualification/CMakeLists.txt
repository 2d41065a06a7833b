# The target `qualify` builds all that qualify.py runs. It comes last, so that it can see which programs there are.
add_executable(survey survey.cpp)
target_compile_features(survey PRIVATE cxx_std_20)
target_compile_options(survey PRIVATE -O0)
target_link_libraries(survey PRIVATE headrace_warnings ${CMAKE_DL_LIBS} $<TARGET_NAME_IF_EXISTS:headrace::rdma>
                                     $<TARGET_NAME_IF_EXISTS:headrace::fabric>)

if(headrace_rdma_FOUND)
  add_library(queue_pair_fault MODULE queue_pair_fault.cpp)
  target_link_libraries(queue_pair_fault PRIVATE headrace::rdma headrace_warnings)
endif()

add_custom_target(qualify)
set(entries "")
foreach(program survey queue_pair_fault doctor pingpong throughput cuda_kernel cuda_tests conformance_shm
                conformance_tcp_io_uring conformance_tcp_two_rails conformance_rdma conformance_rdma_tcp
                conformance_fabric)
  if(TARGET ${program})
    add_dependencies(qualify ${program})
    list(APPEND entries "\"${program}\": \"$<TARGET_FILE:${program}>\"")
  endif()
endforeach()
list(JOIN entries ", " entries)

cmake_host_system_information(RESULT system QUERY DISTRIB_PRETTY_NAME)
string(TOUPPER "CMAKE_CXX_FLAGS_${CMAKE_BUILD_TYPE}" type_flags)
string(STRIP "${CMAKE_CXX_FLAGS} ${${type_flags}}" flags)
string(REGEX REPLACE "[\"\\]" "" flags "${flags}")
string(REGEX MATCH "[^;]+" first_configuration "${CMAKE_CONFIGURATION_TYPES};${CMAKE_BUILD_TYPE}")
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/qualify/programs.json CONTENT "{
  \"format\": 1,
  \"source\": \"${PROJECT_SOURCE_DIR}\",
  \"build\": {\"version\": \"${PROJECT_VERSION}\", \"system\": \"${system}\", \"flags\": \"${flags}\",
            \"compiler\": \"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\"},
  \"programs\": {${entries}}
}
" CONDITION $<CONFIG:${first_configuration}>)

if(HEADRACE_BUILD_TESTS)
  foreach(class Plan SoftwareNics Findings TwoHosts Bundle)
    headrace_add_program_test(../tests/qualify_test.py ${class})
    set_property(TEST qualify_test.${class} APPEND PROPERTY ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/bench
                 BUILD_DIR=${PROJECT_BINARY_DIR})
  endforeach()
  # The longest tests start first, so that the others fill in beside them.
  set_tests_properties(qualify_test.SoftwareNics qualify_test.TwoHosts PROPERTIES COST 30)
  add_test(NAME cuda.real_gpu COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/bench/qualify.py --only gpu
                                      --programs ${PROJECT_BINARY_DIR}/qualify --report gpu-report.json)
  set_tests_properties(cuda.real_gpu PROPERTIES LABELS cuda TIMEOUT 900 SKIP_RETURN_CODE 77)
endif()
