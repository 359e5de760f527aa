// The library's other names in a wheel, which cannot hold links. wheel_hook.py defines LIBRARY as the
// library's file name, and FUNCTIONS(F) as F(name) for each function that it exports.
//
// A copy of the library would be loaded beside the original, with a state of its own. This has no state,
// and depends on the original. dlsym searches dependencies, so NCCL finds the tables there. The linker
// does not, and the loader searches them only after the program's own libraries, NCCL among them. So each
// function is defined here too, as a jump.
#include <dlfcn.h>

#if defined(__x86_64__)
#define JUMP(target) "jmp *" target "(%rip)\n"
#elif defined(__aarch64__)
#define JUMP(target) "adrp x16, " target "\nldr x16, [x16, :lo12:" target "]\nbr x16\n"
#endif

#define DEFINE(name)                                         \
  __attribute__((visibility("hidden"))) void *target_##name; \
  __asm__(".pushsection .text\n.p2align 2\n"                 \
          ".globl " #name "\n.type " #name ", %function\n"   \
          #name ":\n" JUMP("target_" #name) ".popsection");
FUNCTIONS(DEFINE)

__attribute__((constructor)) static void find_targets(void) {
  void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(name) target_##name = dlsym(library, #name);
  FUNCTIONS(FIND)
}
