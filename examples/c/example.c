/* Routes one token through two experts on the CPU. Each computes its own factor times relu(x)^2. */
#include <octomoe/c.h>
#include <stdio.h>
#include <stdlib.h>

static void check(octomoe_status status) {
  if (status == OCTOMOE_OK) return;
  fputs(octomoe_last_error(), stderr);
  _Exit(EXIT_FAILURE);
}

static octomoe_tensor floats(float* values, int32_t rank, const int64_t* shape) {
  return octomoe_contiguous(values, OCTOMOE_FP32, OCTOMOE_CPU, rank, shape);
}

int main(void) {
  const octomoe_tensor ups = floats((float[]){1, 0, 0, 1, 1, 0, 0, 1}, 3, (int64_t[]){2, 2, 2});
  const octomoe_tensor downs = floats((float[]){1, 0, 0, 1, 10, 0, 0, 10}, 3, (int64_t[]){2, 2, 2});
  octomoe_weight up = OCTOMOE_DEFAULT_WEIGHT;
  octomoe_weight down = OCTOMOE_DEFAULT_WEIGHT;
  up.data = &ups;
  down.data = &downs;
  octomoe_experts_options options = OCTOMOE_DEFAULT_EXPERTS_OPTIONS;
  options.layout = OCTOMOE_LAYOUT_UNGATED;
  options.activation = OCTOMOE_RELU2;

  octomoe_experts* experts;
  octomoe_router* router;
  size_t bytes;
  check(octomoe_experts_create(&up, NULL, &down, &options, &experts));
  check(octomoe_router_create(1, NULL, &router));
  check(octomoe_experts_workspace_bytes(experts, 1, 1, &bytes));
  const octomoe_tensor workspace =
      octomoe_contiguous(malloc(bytes), OCTOMOE_UINT8, OCTOMOE_CPU, 1, (int64_t[]){(int64_t)bytes});

  float y[2];
  const int64_t shape[] = {1, 2};
  const octomoe_tensor x = floats((float[]){2, 3}, 2, shape);
  const octomoe_tensor logits = floats((float[]){0, 5}, 2, shape);
  const octomoe_tensor out = floats(y, 2, shape);
  check(octomoe_moe(&x, &logits, router, experts, &out, &workspace, NULL, NULL));
  printf("%g %g\n", y[0], y[1]);

  free(workspace.data);
  octomoe_router_destroy(router);
  octomoe_experts_destroy(experts);
}
