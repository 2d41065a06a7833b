# An outside project. It sets no C++ standard, since linking headrace must be enough. The scenario writes
# obtain.cmake and link.cmake beside it, mostly from the guide's own lines.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)

# This directory asks for the package before the rest of the project does.
if(WITH_MODULE)
  add_subdirectory(module)
endif()

include(obtain.cmake)
if(TARGET headrace_warnings)
  message(FATAL_ERROR "headrace's own programs became part of a user's build")
endif()

add_executable(loader ${PROGRAM})
target_include_directories(loader PRIVATE ${POISON_DIR})
target_compile_definitions(loader PRIVATE ${DEFINITIONS})
include(link.cmake)

if(WITH_LIBRARIES)
  add_subdirectory(libraries)
endif()
