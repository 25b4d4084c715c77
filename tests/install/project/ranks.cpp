// A user's program on spool::distributed: each rank gives 1, and the sum is their number.
#include <spool/train/distributed/distributed.h>

#include <spool/ops/create/create.h>

int main() {
  bool is_right = false;
  spool::distributed::run([&](spool::distributed::World& world) {
    is_right = world.size() == 2 && world.all_reduce(spool::ones({})).item<int>() == 2;
  });
  return is_right ? 0 : 1;
}
