// Linked into the static programs. Static glibc still obeys the host's nsswitch.conf, and loads the modules that it
// names (mdns, systemd, sss and so on). Those are built for the host's glibc, and can crash any other.
// "files" and "dns" are built in since glibc 2.34, and load nothing.
#include <nss.h>

#if !__GLIBC_PREREQ(2, 34)
#error "a static build needs glibc 2.34 or later"
#endif

__attribute__((constructor)) static void use_only_built_in_lookups(void) {
  __nss_configure_lookup("hosts", "files dns");
  // The home folder is looked up when HOME is not set.
  __nss_configure_lookup("passwd", "files");
}
