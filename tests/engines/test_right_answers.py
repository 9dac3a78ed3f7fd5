"""What a real model must get right."""

from support.reference import wide
from support.servers import SMALL_MODEL

from anyjev_core.readout import answer_mass
from anyjev_deployments.engines.torch.engine import TorchEngine
from anyjev_deployments.settings import ModelSettings
from anyjev_deployments.shards import Shard


async def test_version_2_keeps_its_answer_mass_past_26_options():
    engine = TorchEngine(ModelSettings(model=SMALL_MODEL))
    readings = await engine.read([Shard("7", wide(count), 0, wording=2) for count in (26, 27)])
    at_26, at_27 = (answer_mass(reading.logprobs) for reading in readings)
    assert at_27 > 0.8 * at_26 > 0.5
