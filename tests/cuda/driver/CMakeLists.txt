# A driver for machines with no GPU. A program gets it by having this folder in LD_LIBRARY_PATH.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_stand_in SHARED ${sources})
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET hidden
                                               LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/cuda/stand-in)
target_include_directories(cuda_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(cuda_stand_in PRIVATE headrace::cuda headrace_warnings)
target_compile_options(cuda_stand_in PRIVATE -O1 -g1)
# Like a real driver it stays once loaded, since it has a fork handler and state.
target_link_options(cuda_stand_in PRIVATE LINKER:-z,nodelete)
add_dependencies(tests cuda_stand_in)
