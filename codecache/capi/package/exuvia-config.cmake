# Gives the targets exuvia::exuvia, which is shared, and exuvia::static.

if(NOT TARGET exuvia::exuvia)
    get_filename_component(_exuvia_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

    add_library(exuvia::exuvia SHARED IMPORTED)
    set_target_properties(exuvia::exuvia PROPERTIES
        IMPORTED_LOCATION "${_exuvia_prefix}/lib/libexuvia.so.@VERSION@"
        IMPORTED_SONAME libexuvia.so.0
        INTERFACE_INCLUDE_DIRECTORIES "${_exuvia_prefix}/include")

    add_library(exuvia::static STATIC IMPORTED)
    set_target_properties(exuvia::static PROPERTIES
        IMPORTED_LOCATION "${_exuvia_prefix}/lib/libexuvia.a"
        INTERFACE_INCLUDE_DIRECTORIES "${_exuvia_prefix}/include"
        INTERFACE_LINK_LIBRARIES "-Wl,--gc-sections;pthread;dl;rt;m")

    unset(_exuvia_prefix)
endif()
