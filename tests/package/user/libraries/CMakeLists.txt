# A user's libraries that keep headrace private, and a program that gets it only through each of them.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
foreach(type IN ITEMS STATIC OBJECT)
  string(TOLOWER ${type} name)
  add_library(${name}_feeder ${type} ../feeds.cpp)
  target_link_libraries(${name}_feeder PRIVATE headrace::separate headrace::feed headrace::auth)
  add_executable(${name}_program ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  target_link_libraries(${name}_program PRIVATE ${name}_feeder)
endforeach()
# The object library compiles its own copy of each back end, and keys show that soonest.
target_link_libraries(static_feeder PRIVATE headrace::tcp)
target_compile_definitions(static_feeder PRIVATE USE_TCP)

# CMake refuses these if the library depends on a target that nobody exports.
install(TARGETS static_feeder EXPORT feederTargets)
install(EXPORT feederTargets DESTINATION share/cmake/feeder)
if(TARGET headrace_separate)
  export(EXPORT headraceTargets NAMESPACE headrace:: FILE headraceTargets.cmake)
endif()
export(EXPORT feederTargets)
