// Runs the tests whose names contain the argument, or all.
#include <sstream>

#include "support.h"

void add_command_tests(), add_ring_tests(), add_verbs_tests();

int main(int count, char** arguments) {
  add_command_tests(), add_ring_tests(), add_verbs_tests();
  unsigned passed = 0, failed = 0;
  for (const Test& test : tests) {
    if (count > 1 && test.name.find(arguments[1]) == std::string::npos) continue;
    FILE* said = tmpfile();
    const pid_t child = fork();
    if (child == 0) {
      dup2(fileno(said), 2), alarm(60);
      std::istringstream words(test.variables);
      for (std::string word; words >> word;) putenv(strdup(("VIRTUAL_CONNECTX_" + word).c_str()));
      test.body(), _exit(0);
    }
    int status;
    waitpid(child, &status, 0);
    (status ? failed : passed)++;
    if (status) fprintf(stderr, "FAILED (%#x): %s [%s]\n", status, test.name.c_str(), test.variables.c_str());
    rewind(said);
    for (char line[512]; status && fgets(line, sizeof line, said);) fputs(line, stderr);
    fclose(said);
  }
  printf("%u passed, %u failed\n", passed, failed);
  return failed || !passed;
}
