"""What a deployment to a scheduler keeps. Each is only compiled, so no scheduler is asked."""

import re

import pytest

from gpucal_flow.metaflow.resources import asks_for_a_gpu
from tests.support.flows import AS_A_POD, Flow, on_s3, one_step

SPEC = "gpucal_flow.metaflow.decorators.gpu_profile:interval=2,autosize=True"
PLAIN_FLOW = """
from metaflow import FlowSpec, step
class F(FlowSpec):
    @step
    def start(self): self.next(self.end)
    @step
    def end(self): pass
F()
"""


def add_job_queue(url, name):
    """In the mock of AWS that serves S3."""
    import boto3

    aws = boto3.Session("test", "test", region_name="us-east-1")
    role = aws.client("iam", endpoint_url=url).create_role(RoleName=name, AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    batch = aws.client("batch", endpoint_url=url)
    ec2 = aws.client("ec2", endpoint_url=url)
    machines = {
        "type": "FARGATE",
        "maxvCpus": 1,
        "subnets": [ec2.describe_subnets()["Subnets"][0]["SubnetId"]],
        "securityGroupIds": [ec2.describe_security_groups()["SecurityGroups"][0]["GroupId"]],
    }
    made = batch.create_compute_environment(
        computeEnvironmentName=name, type="MANAGED", serviceRole=role, computeResources=machines
    )
    order = [{"order": 1, "computeEnvironment": made["computeEnvironmentArn"]}]
    batch.create_job_queue(jobQueueName=name, state="ENABLED", priority=1, computeEnvironmentOrder=order)


@pytest.mark.parametrize(
    ("scheduler", "name"),
    [
        ("argo-workflows", "gpu_profile"),
        pytest.param("argo-workflows", "gpucal_flow.gpu_profile", marks=pytest.mark.slow),
        pytest.param("step-functions", "gpu_profile", marks=pytest.mark.slow),
    ],
)
def test_with_reaches_every_deployed_step_of_a_flow_that_does_not_import_gpucal(tmp_path, s3, scheduler, name):
    flow = Flow(tmp_path, "")
    (tmp_path / "flow.py").write_text(PLAIN_FLOW)
    on_s3(flow, s3)
    if scheduler == "step-functions":
        add_job_queue(s3.url, "test")
    flow.environment |= {
        "AWS_ENDPOINT_URL": s3.url,
        "KUBECONFIG": str(tmp_path / "no-cluster"),
        "METAFLOW_ECS_S3_ACCESS_IAM_ROLE": "arn:aws:iam::123456789012:role/test",
        "METAFLOW_ECS_FARGATE_EXECUTION_ROLE": "arn:aws:iam::123456789012:role/test",
        "METAFLOW_SFN_IAM_ROLE": "arn:aws:iam::123456789012:role/test",
        "METAFLOW_BATCH_JOB_QUEUE": "test",
        "METAFLOW_SERVICE_VERSION_CHECK": "false",
    }
    output = flow.run("--with", f"{name}:interval=2,autosize=True", scheduler, "create", "--only-json")
    commands = [line for line in output.splitlines() if re.search(r" step (start|end) --run-id", line)]
    assert [SPEC in command for command in commands] == [True, True], output
    assert "autosize has no effect on start here" in output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"gpu": "1.0"}, True),
        ({"gpu": None, "extended_resources": {"nvidia.com/mig-1g.10gb": "1"}}, True),
        ({"extended_resources": {"nvidia.com/gpu.shared": 1}}, True),
        ({"extended_resources": {"nvidia.com/mig-1g.10gb": "0"}}, False),
        ({"gpu": 0, "extended_resources": {"vpc.amazonaws.com/efa": "4"}}, False),
    ],
)
def test_gpu_profile_all_takes_a_mig_slice_for_a_gpu(arguments, expected):
    assert asks_for_a_gpu([{"times": 3}, arguments]) is expected


@pytest.mark.slow
def test_gpu_profile_all_profiles_a_step_that_asks_for_a_mig_slice(driver, tmp_path, s3):
    decorator = '@kubernetes(extended_resources={"nvidia.com/mig-1g.10gb":"1"})'
    flow = Flow(tmp_path, one_step(decorator, "wait_for_card()", f"{AS_A_POD}\n@gpu_profile_all"))
    on_s3(flow, s3)
    flow.run()
    assert flow.ask("len(get_cards(run['start'].task))") == 1
