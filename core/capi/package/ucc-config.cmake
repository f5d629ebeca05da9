# Defines ucc::ucc. Paths are relative to this file, so the installed tree can be moved.
get_filename_component(_ucc_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(UCC_INCLUDE_DIRS "${_ucc_prefix}/include")
set(UCC_LIBRARIES "${_ucc_prefix}/lib/libucc.so.1")
unset(_ucc_prefix)

if(NOT TARGET ucc::ucc)
  add_library(ucc::ucc SHARED IMPORTED)
  set_target_properties(ucc::ucc PROPERTIES
    IMPORTED_LOCATION "${UCC_LIBRARIES}"
    IMPORTED_SONAME libucc.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${UCC_INCLUDE_DIRS}")
endif()
