# The compiled form of the library, behind headrace::separate. The source tree and the installed package both read
# this file, so the user's build compiles it, with the user's compiler and flags.

# Adds a target that compiles separate/<part>.cpp for each part, but only when another target needs it.
function(_headrace_add_parts target type include_dir)
  list(TRANSFORM ARGN REPLACE ".+" "${include_dir}/headrace/separate/\\0.cpp" OUTPUT_VARIABLE sources)
  add_library(${target} ${type} EXCLUDE_FROM_ALL ${sources})
  # Each part stays an object of its own, so that the linker takes only those that a program calls.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
endfunction()

# Adds the static library. Each back end's target defines a HEADRACE_WITH_ macro, and for each such macro of a user's
# target, the library's property PART_FOR_<macro> joins that target's sources. CMake lets sources depend on a
# target's definitions, but not libraries.
function(_headrace_add_core library include_dir)
  _headrace_add_parts(${library} STATIC "${include_dir}" channel feed)
  target_compile_definitions(${library} PUBLIC HEADRACE_SEPARATE_COMPILATION)
  target_link_libraries(${library} PRIVATE headrace::headrace ${ARGN})

  # CMake gives the definitions only once, however often an expression asks. So they are written into the text of
  # a second expression, which reads the properties.
  set(macros "$<FILTER:$<TARGET_PROPERTY:COMPILE_DEFINITIONS>,INCLUDE,^HEADRACE_WITH_[A-Z]+$>")
  set(open "$<1:$><TARGET_PROPERTY:${library}$<COMMA>PART_FOR_")
  set(close "$<ANGLE-R>")
  set(parts "$<GENEX_EVAL:${open}$<JOIN:${macros},${close}$<SEMICOLON>${open}>${close}>")
  set_property(TARGET ${library} PROPERTY INTERFACE_SOURCES "$<GENEX_EVAL:${parts}>")
endfunction()

# Adds the object library <library>_<backend>.
function(_headrace_add_backend_part library backend include_dir)
  set(part ${library}_${backend})
  _headrace_add_parts(${part} OBJECT "${include_dir}" ${backend})
  target_link_libraries(${part} PRIVATE headrace::${backend} ${ARGN})
  # The macro makes a file emit all the calls that it reads, and a transport reads the channel's.
  if(backend STREQUAL "auth")
    target_compile_definitions(${part} PRIVATE HEADRACE_SEPARATE_COMPILATION)
  endif()

  # A user's object library cannot hold another's object. If all its links are public, its own users get the
  # object. Otherwise they may not, so it compiles the part itself.
  set(is_objects "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,OBJECT_LIBRARY>")
  set(all_public "$<STREQUAL:$<TARGET_PROPERTY:LINK_LIBRARIES>,$<TARGET_PROPERTY:INTERFACE_LINK_LIBRARIES>>")
  set(own_copy "$<$<NOT:${all_public}>:${include_dir}/headrace/separate/${backend}.cpp>")
  string(TOUPPER PART_FOR_HEADRACE_WITH_${backend} property)
  set_property(TARGET ${library} PROPERTY ${property} "$<IF:${is_objects},${own_copy},$<TARGET_OBJECTS:${part}>>")
endfunction()

# Adds `library`, with a part for each back end that was found. Further arguments are targets that hold flags for
# them. Targets are global, so a later call from another directory adds only what is missing.
function(_headrace_add_library library include_dir)
  if(NOT TARGET ${library})
    _headrace_add_core(${library} "${include_dir}" ${ARGN})
  endif()
  foreach(backend IN ITEMS auth tcp rdma dpdk)
    if(headrace_${backend}_FOUND AND NOT TARGET ${library}_${backend})
      _headrace_add_backend_part(${library} ${backend} "${include_dir}" ${ARGN})
    endif()
  endforeach()
endfunction()
