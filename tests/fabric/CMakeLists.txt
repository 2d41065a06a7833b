find_library(HEADRACE_REAL_LIBFABRIC fabric)
if(NOT headrace_fabric_FOUND OR NOT HEADRACE_REAL_LIBFABRIC)
  add_test(NAME fabric.unbuilt COMMAND sh -c "echo 'SKIPPED: the tests of Fabric need libfabric-dev'; exit 77")
  set_tests_properties(fabric.unbuilt PROPERTIES LABELS fabric SKIP_RETURN_CODE 77)
  return()
endif()

add_subdirectory(shim)

# One program serves every provider, which the environment chooses.
add_executable(conformance_fabric ../backends/fabric.cpp harness/site.cpp efa.cpp providers.cpp)
target_link_libraries(conformance_fabric PRIVATE backend_harness suite_contracts headrace::fabric headrace::engine)
add_dependencies(conformance_fabric fabric_shim)

# Otherwise each endpoint of "tcp;ofi_rxm" fills some 50 MiB of receive buffers.
set(small_endpoints FI_OFI_RXM_MSG_RX_SIZE=128)
set(shim_folder ${CMAKE_CURRENT_BINARY_DIR}/shim)

# Runs the cases that `selection` names as the test fabric.<name>. Further arguments are its environment. Loading
# libfabric is slow, so a test covers all the topics.
function(headrace_add_fabric_test name selection)
  add_test(NAME fabric.${name} COMMAND conformance_fabric --filenames-as-tags ${selection})
  set_tests_properties(fabric.${name} PROPERTIES LABELS fabric TIMEOUT 600 SKIP_RETURN_CODE 77 COST 50
                                                 FAIL_REGULAR_EXPRESSION "No test cases matched"
                                                 ENVIRONMENT "${small_endpoints};${ARGN}")
endfunction()

headrace_add_fabric_test(tcp "~[#efa]" HEADRACE_FABRIC_PROVIDER=tcp)
headrace_add_fabric_test(shm "~[fabric]" HEADRACE_FABRIC_PROVIDER=shm)
headrace_add_fabric_test(shim "~[#providers]" LD_LIBRARY_PATH=${shim_folder})
headrace_add_fabric_test(shim_with_tcp "[brief],[#stats]" LD_LIBRARY_PATH=${shim_folder} HEADRACE_FABRIC_PROVIDER=efa
                         HEADRACE_FABRIC_WITH_TCP=1)
if(headrace_cuda_FOUND)
  add_dependencies(conformance_fabric cuda_stand_in)
  headrace_add_fabric_test(shim_with_cuda "[brief],[#stats]" ${on_stand_in}:${shim_folder} HEADRACE_TEST_MEMORY=cuda)
endif()
add_dependencies(tests conformance_fabric)
