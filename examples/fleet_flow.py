"""Screen the nodes of a foreach. Run it with: python examples/fleet_flow.py run"""

from metaflow import FlowSpec, catch, resources, step

import gpucal_flow as gc
from gpucal_flow import gpu_fleet


class FleetFlow(FlowSpec):
    @step
    def start(self) -> None:
        self.slots = list(range(3))
        self.next(self.screen, foreach="slots")

    @catch  # so that the join runs even if a node dies
    @resources(gpu=1)
    @step
    def screen(self) -> None:
        self.gpu_check = gc.check().to_dict()
        self.next(self.join)

    @gpu_fleet
    @step
    def join(self, inputs) -> None:
        self.next(self.end)

    @step
    def end(self) -> None:
        print(f"Use {self.gpu_fleet['passing']}; leave out {self.gpu_fleet['failing']}")


if __name__ == "__main__":
    FleetFlow()
