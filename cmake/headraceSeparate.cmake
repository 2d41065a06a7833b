# The compiled form of the library, behind headrace::separate. The source tree and the installed package both read
# this file, so the user's build compiles it, with the user's compiler and flags.
#
# Each part is an object library, whose object joins the targets that need it. Unlike an archive, that leaves a
# user's static library complete, and lets the choice depend on a target's own flags.

# Adds separate/<part>.cpp as <library>_<part>_default and <library>_<part>_hidden, which differ in visibility. Each
# is compiled only when a target needs it. Further arguments are the targets that it links.
function(_headrace_add_part library part include_dir)
  foreach(visibility IN ITEMS default hidden)
    set(target ${library}_${part}_${visibility})
    add_library(${target} OBJECT EXCLUDE_FROM_ALL "${include_dir}/headrace/separate/${part}.cpp")
    set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET ${visibility} POSITION_INDEPENDENT_CODE ON
                                               UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
    target_compile_options(${target} PRIVATE -fno-semantic-interposition)
    target_link_libraries(${target} PRIVATE ${ARGN})
    target_compile_definitions(${target} PRIVATE HEADRACE_SEPARATE_COMPILATION)
  endforeach()
endfunction()

# Sets `result` to an expression for the flags that must agree between a target and the library. `owner` is a target
# and a comma, or empty for the target that links the library. CMake gives each of these properties only once while
# it works out a target's sources, so the expression must not be used twice.
function(_headrace_abi_flags result owner)
  set(pattern "^(-D)?(_GLIBCXX_|_LIBCPP_|HEADRACE_ASSERTIONS)|^-(stdlib=|fsanitize=|fvisibility=|m32$)")
  set(flags "$<TARGET_PROPERTY:${owner}COMPILE_DEFINITIONS>$<SEMICOLON>$<TARGET_PROPERTY:${owner}COMPILE_OPTIONS>")
  set(${result} "$<REMOVE_DUPLICATES:$<FILTER:${flags},INCLUDE,${pattern}>>" PARENT_SCOPE)
endfunction()

# Gives each target that links `library` the objects of the parts named, or else a copy of its own to compile.
function(_headrace_give_parts library include_dir)
  set(is_visible "$<IN_LIST:_$<TARGET_PROPERTY:CXX_VISIBILITY_PRESET>,_$<SEMICOLON>_default>")
  set(objects "")
  foreach(part IN LISTS ARGN)
    set(object "$<TARGET_OBJECTS:${library}_${part}_$<IF:${is_visible},default,hidden>>")
    if(part IN_LIST headrace_BACKENDS)
      string(TOUPPER HEADRACE_WITH_${part} property)
      set(object "$<$<BOOL:$<TARGET_PROPERTY:${property}>>:${object}>")
    endif()
    string(APPEND objects "${object}$<SEMICOLON>")
  endforeach()

  set(own_copy "${include_dir}/headrace/separate.cpp")
  _headrace_abi_flags(their_flags "")
  _headrace_abi_flags(our_flags "${library}_channel_default,")
  set(for_linked_target "$<IF:$<STREQUAL:${their_flags},${our_flags}>,${objects},${own_copy}>")
  # An object library cannot hold another's object. If all its links are public, its own users get the objects.
  set(all_public "$<STREQUAL:$<TARGET_PROPERTY:LINK_LIBRARIES>,$<TARGET_PROPERTY:INTERFACE_LINK_LIBRARIES>>")
  set(for_object_library "$<$<NOT:${all_public}>:${own_copy}>")
  set(is_object_library "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,OBJECT_LIBRARY>")
  set_property(TARGET ${library} PROPERTY INTERFACE_SOURCES
               "$<IF:${is_object_library},${for_object_library},${for_linked_target}>")
endfunction()

# Adds `library`, with a part for each back end that was found. Further arguments are targets that hold flags for
# the parts. Targets are global, so a later call from another directory adds only what is missing.
function(_headrace_add_library library include_dir)
  if(NOT TARGET ${library})
    add_library(${library} INTERFACE)
    target_compile_definitions(${library} INTERFACE HEADRACE_SEPARATE_COMPILATION)
    _headrace_add_part(${library} channel "${include_dir}" headrace::headrace ${ARGN})
    _headrace_add_part(${library} engine "${include_dir}" headrace::headrace ${ARGN})
    _headrace_add_part(${library} feed "${include_dir}" headrace::headrace ${ARGN})
  endif()
  set(parts channel engine feed)
  foreach(backend IN ITEMS auth tcp rdma fabric dpdk)
    if(headrace_${backend}_FOUND AND NOT TARGET ${library}_${backend}_default)
      _headrace_add_part(${library} ${backend} "${include_dir}" headrace::${backend} ${ARGN})
    endif()
    if(TARGET ${library}_${backend}_default)
      list(APPEND parts ${backend})
    endif()
  endforeach()
  _headrace_give_parts(${library} "${include_dir}" ${parts})
endfunction()
