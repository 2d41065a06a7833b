# These tests put several copies of the library into one process. The cases are compiled twice, with the headers alone
# and against the compiled library, and every module is linked from those objects.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_UNITY_BUILD OFF)

add_library(module_options INTERFACE)
target_include_directories(module_options INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(module_options INTERFACE HEADRACE_ASSERTIONS)
target_compile_options(module_options INTERFACE -O0 -g0 -fdata-sections)
target_link_libraries(module_options INTERFACE headrace::headrace headrace_warnings)

set(with_cuda "")
if(headrace_cuda_FOUND)
  target_compile_definitions(module_options INTERFACE HEADRACE_TEST_CUDA)
  target_include_directories(module_options SYSTEM INTERFACE ${HEADRACE_CUDA_INCLUDE_DIR})
  add_library(module_cuda OBJECT cuda.cpp)
  target_compile_definitions(module_cuda PRIVATE HEADRACE_SEPARATE_COMPILATION)
  target_link_libraries(module_cuda PRIVATE module_options)
  set(with_cuda module_cuda)
endif()

add_library(module_header_only OBJECT module.cpp)
target_link_libraries(module_header_only PUBLIC module_options)
add_library(module_separate OBJECT module.cpp)
target_link_libraries(module_separate PUBLIC module_options test_library)
add_library(module_host OBJECT host.cpp)
target_link_libraries(module_host PUBLIC module_options)

# Links module_<name> from the object libraries that follow. A SEALED one hides all symbols but its entry point.
function(headrace_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg SEALED "" "")
  add_library(module_${name} SHARED)
  target_link_libraries(module_${name} PRIVATE ${arg_UNPARSED_ARGUMENTS})
  # It has no sources, so this only picks the form of the compiled library that the other tests use.
  set_target_properties(module_${name} PROPERTIES CXX_VISIBILITY_PRESET default)
  if(arg_SEALED)
    target_link_options(module_${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                                               LINKER:--exclude-libs,ALL LINKER:--gc-sections)
  endif()
endfunction()

headrace_add_module(hidden module_header_only)
headrace_add_module(hidden_cuda module_header_only ${with_cuda})
headrace_add_module(sealed_cuda SEALED module_header_only ${with_cuda})
headrace_add_module(compiled SEALED module_separate)
headrace_add_module(compiled_cuda SEALED module_separate ${with_cuda})

add_executable(plain_host)
target_link_libraries(plain_host PRIVATE module_host)
add_executable(linked_host)
target_link_libraries(linked_host PRIVATE module_host module_hidden module_hidden_cuda)
target_link_options(linked_host PRIVATE LINKER:--no-as-needed)
# This one holds the library itself, and exports none of it.
add_executable(host_with_library)
target_link_libraries(host_with_library PRIVATE module_host module_header_only)

# Runs the cases in `host`. Each further argument is the name of a module, or starts with a dash and is passed on.
function(headrace_add_module_test name host)
  list(TRANSFORM ARGN REPLACE "^[a-z].*" "$<TARGET_FILE:module_\\0>" OUTPUT_VARIABLE arguments)
  add_test(NAME modules.${name} COMMAND ${host} ${arguments})
  set_tests_properties(modules.${name} PROPERTIES LABELS modules TIMEOUT 120 ENVIRONMENT ${on_stand_in})
endfunction()

headrace_add_module_test(linked linked_host hidden hidden_cuda sealed_cuda)
headrace_add_module_test(dlopened plain_host hidden sealed_cuda hidden_cuda)
headrace_add_module_test(compiled_library plain_host compiled compiled_cuda sealed_cuda)
headrace_add_module_test(earliest_closed plain_host --close-earliest compiled hidden_cuda sealed_cuda)
headrace_add_module_test(plug_in host_with_library - sealed_cuda compiled_cuda)

# This module has libstdc++'s older layout of strings, as many Python wheels do. The unit tests call it.
add_library(module_old_abi SHARED old_abi.cpp)
target_compile_definitions(module_old_abi PRIVATE _GLIBCXX_USE_CXX11_ABI=0)
target_include_directories(module_old_abi PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(module_old_abi PRIVATE -O2)
target_link_libraries(module_old_abi PRIVATE headrace::headrace headrace_warnings)

get_directory_property(targets BUILDSYSTEM_TARGETS)
add_dependencies(tests ${targets})
