/* A static glibc would load the modules that /etc/nsswitch.conf names, and those of another
 * machine belong to another glibc. The two named here are built in, since glibc 2.34. */

#include <nss.h>

#if !__GLIBC_PREREQ(2, 34)
#error "build on a machine with glibc 2.34 or later; the result runs on older ones too"
#endif

__attribute__((constructor)) static void use_built_in_lookups(void) {
    __nss_configure_lookup("hosts", "files dns");
    __nss_configure_lookup("passwd", "files");
}
