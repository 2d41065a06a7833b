#include "support/namespaces.hpp"

#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>

#include <fstream>
#include <vector>

#include "support/expect.hpp"

namespace test {
namespace {

void write_setting(const char* path, const std::string& text) {
  std::ofstream file{path};
  if (!(file << text << std::flush)) throw Unsupported{std::string{path} + " cannot be written here"};
}

void run_network_tool(const std::string& name, std::initializer_list<std::string> arguments) {
  std::vector<std::string> words{name};
  words.insert(words.end(), arguments);
  std::string command;
  std::vector<char*> argv;
  for (std::string& word : words) {
    command += word + " ";
    argv.push_back(word.data());
  }
  argv.push_back(nullptr);

  // An ordinary user's PATH often lacks sbin.
  pid_t pid = 0;
  if (::posix_spawnp(&pid, name.c_str(), nullptr, nullptr, argv.data(), environ) != 0 &&
      ::posix_spawn(&pid, ("/sbin/" + name).c_str(), nullptr, nullptr, argv.data(), environ) != 0) {
    throw Unsupported{name + " is not installed"};
  }
  int status = 0;
  while (::waitpid(pid, &status, 0) < 0) EXPECT(errno == EINTR);
  if (status != 0) throw Unsupported{command + "fails here"};
}

void bring_up(const std::string& device, const std::string& host) {
  ip({"address", "add", host + "/24", "dev", device});
  ip({"link", "set", device, "up"});
}

}  // namespace

void enter_namespaces(int flags) {
  const std::string user = "0 " + std::to_string(::geteuid()) + " 1";
  const std::string group = "0 " + std::to_string(::getegid()) + " 1";
  if (::unshare(CLONE_NEWUSER | flags) != 0) {
    throw Unsupported{"namespaces are not allowed here: " + std::generic_category().message(errno)};
  }
  write_setting("/proc/self/setgroups", "deny");
  write_setting("/proc/self/uid_map", user);
  write_setting("/proc/self/gid_map", group);
}

void enter_empty_network() {
  enter_namespaces(CLONE_NEWNET);
  ip({"link", "set", "lo", "up"});
}

void ip(std::initializer_list<std::string> arguments) { run_network_tool("ip", arguments); }

void nft(const std::string& commands) { run_network_tool("nft", {commands}); }

Child start_far_host(const Child::Body& body) {
  enter_empty_network();
  Child far{[&](const Line& near) {
    checked(::unshare(CLONE_NEWNET), "unshare");
    near.say("apart");
    near.hear();
    ip({"link", "set", "lo", "up"});
    bring_up(far_device, far_host);
    near.say("up");
    body(near);
  }};
  far.line().hear();
  ip({"link", "add", "near", "type", "veth", "peer", "name", far_device, "netns", std::to_string(far.pid())});
  bring_up("near", near_host);
  far.line().say("wired");
  far.line().hear();
  return far;
}

}  // namespace test
