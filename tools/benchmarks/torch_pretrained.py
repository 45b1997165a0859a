"""Times SmolVLM in `transformers` with PEFT, in a process without JAX."""

import functools
import time
from collections.abc import Sequence

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAPTIONS, BEAMS, NEW_TOKENS = 5, 3, 13


class Peer:
  """The model as the two libraries' guides set it up, but for its cached tower.

  Those guides run the tower for each caption in each step, which would be most of the
  time. Here its tokens go in through `inputs_embeds`.
  """

  def __init__(self, dtype: str, device: str, prompt: str) -> None:
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(
      NAME, dtype=getattr(torch, dtype)
    )
    matrices = r"model\.text_model\..*_proj"
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules=matrices)
    self._model = peft.get_peft_model(model, settings).to(device)
    self._tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    adapter = [x for x in self._model.parameters() if x.requires_grad]
    self._optimizer = torch.optim.AdamW(adapter, 1e-4)
    image = f"<fake_token_around_image><global-img>{'<image>' * 64}"
    turn = f"{image}<fake_token_around_image>{prompt}<end_of_utterance>"
    self._prompt = f"<|im_start|>User:{turn}\nAssistant:"

  def tower(self, images: int) -> None:
    import torch

    pixels = torch.rand(images, 1, 3, 512, 512).to(
      self._model.device, self._model.dtype
    )
    with torch.inference_mode():
      self._model.get_image_features(pixels).pooler_output[0].cpu()

  def step(self, captions: Sequence[str]) -> None:
    texts = [f"{self._prompt} {caption}<end_of_utterance>" for caption in captions]
    rows = self._tokenizer(
      texts, padding=True, padding_side="right", return_tensors="pt"
    )
    rows = rows.to(self._model.device)
    labels = rows.input_ids.masked_fill(rows.attention_mask == 0, -100)
    labels[:, : len(self._tokenizer(self._prompt).input_ids)] = -100
    loss = self._model(
      inputs_embeds=self._model.get_input_embeddings()(rows.input_ids),
      attention_mask=rows.attention_mask,
      labels=labels,
      use_cache=False,
    ).loss
    loss.backward()
    self._optimizer.step()
    self._optimizer.zero_grad()
    loss.item()

  def generate(self, images: int, beams: int) -> None:
    rows = self._tokenizer([self._prompt] * images, return_tensors="pt")
    rows = rows.to(self._model.device)
    self._model.generate(
      inputs_embeds=self._model.get_input_embeddings()(rows.input_ids),
      attention_mask=rows.attention_mask,
      num_beams=beams,
      do_sample=False,
      min_new_tokens=NEW_TOKENS,
      max_new_tokens=NEW_TOKENS,
    ).cpu()


_peer = functools.cache(Peer)


def seconds(options: tuple[str, str, str], name: str, *arguments: object) -> float:
  """Times one call of the method `name` of the `Peer` with these options."""
  call = getattr(_peer(*options), name)
  start = time.perf_counter()
  call(*arguments)
  return time.perf_counter() - start
