import kubernetes_validate
import pytest
import yaml

from tests.support.box import ROOT


def test_the_job_fits_the_schema_which_a_misspelt_one_does_not():
    text = (ROOT / "examples/kubernetes-job.yaml").read_text()
    version = kubernetes_validate.utils.latest_version()
    kubernetes_validate.validate(yaml.safe_load(text), version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(yaml.safe_load(text.replace("runAsUser", "runAs")), version, strict=True)


def test_the_image_copies_only_what_exists():
    lines = (ROOT / "examples/Containerfile").read_text().splitlines()
    sources = [source for line in lines if line.startswith("COPY") for source in line.split()[1:-1]]
    assert sources and all((ROOT / source).exists() for source in sources)
