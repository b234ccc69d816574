"""Pretrained models from Hugging Face. Each function downloads one, and gives (model, inputs)."""

from functools import partial

import torch

SENTENCES = [
    "The cat sat on the mat and looked at the door.",
    "Prices rose again in March, the bank said on Monday.",
    "Is it far from here to the station?",
    "She won the race by a metre.",
    "Yes.",
    "He opened the letter slowly and began to read it aloud.",
    "Rain is likely in the north tomorrow.",
    "We tried three models and none of them trained.",
]
CAUSAL, MASKED = "AutoModelForCausalLM", "AutoModelForMaskedLM"
SEQUENCE, CLASSIFIER = "AutoModelForSeq2SeqLM", "AutoModelForSequenceClassification"
DISTILGPT2, DISTILBERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def loaded(name, task, **options):
    import transformers

    return getattr(transformers, task).from_pretrained(name, dtype=torch.float32, **options)


def for_text(name, task="AutoModel", opening="", words=99, **options):
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), loaded(name, task, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    texts = [opening + " ".join(each.split()[:words]) for each in SENTENCES]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    if task in (CAUSAL, SEQUENCE):
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return model, inputs


def photographs(side):
    from sklearn.datasets import load_sample_images

    images = [torch.tensor(each.copy()).permute(2, 0, 1) / 255 for each in load_sample_images().images]
    crops = [each[:, top : top + side, left : left + side] for each in images for top, left in ((0, 0), (150, 300))]
    return (torch.stack(crops) - 0.45) / 0.225


def for_images(name, task="AutoModelForImageClassification", **options):
    return loaded(name, task, **options), {"pixel_values": photographs(224)}


def from_timm(name, **options):
    import timm

    return timm.create_model(name, pretrained=True, **options), photographs(128)


def whisper(name):
    inputs = {"input_features": 0.5 * torch.randn(2, 80, 3000), "labels": torch.randint(5000, (2, 8))}
    return loaded(name, "AutoModelForSpeechSeq2Seq"), inputs


INTACT = {
    "DistilGPT2": partial(for_text, DISTILGPT2, CAUSAL),
    "DistilGPT2, after BOS": partial(for_text, DISTILGPT2, CAUSAL, opening="<|endoftext|>"),
    "DistilGPT2, short sentences": partial(for_text, DISTILGPT2, CAUSAL, words=3),
    "GPT-2": partial(for_text, "openai-community/gpt2", CAUSAL),
    "SmolLM2": partial(for_text, "HuggingFaceTB/SmolLM2-135M-Instruct", CAUSAL),
    "T5-small": partial(for_text, "google-t5/t5-small", SEQUENCE),
    "Flan-T5-small": partial(for_text, "google/flan-t5-small", SEQUENCE),
    "DistilBERT": partial(for_text, DISTILBERT, MASKED),
    "DistilBERT on SST-2": partial(for_text, f"{DISTILBERT}-finetuned-sst-2-english", CLASSIFIER),
    "BERT": partial(for_text, "google-bert/bert-base-uncased"),
    "RoBERTa": partial(for_text, "FacebookAI/roberta-base", MASKED),
    "MiniLM": partial(for_text, MINILM),
    "ResNet-18": partial(from_timm, "resnet18.a1_in1k"),
    "ResNet-50": partial(for_images, "microsoft/resnet-50"),
    "ViT": partial(for_images, "google/vit-base-patch16-224"),
    "DINOv2": partial(for_images, "facebook/dinov2-small", "AutoModel"),
    "Whisper-tiny": partial(whisper, "openai/whisper-tiny"),
    "wav2vec 2.0": lambda: (loaded("facebook/wav2vec2-base-960h", "AutoModelForCTC"), torch.randn(4, 8000)),
    # These had no say in the thresholds.
    "Flan-T5-base": partial(for_text, "google/flan-t5-base", SEQUENCE),
    "MPNet": partial(for_text, "sentence-transformers/all-mpnet-base-v2"),
    "E5-small": partial(for_text, "intfloat/e5-small-v2"),
    "MS MARCO cross-encoder": partial(for_text, "cross-encoder/ms-marco-MiniLM-L6-v2", CLASSIFIER),
    "BERT for names": partial(for_text, "dslim/bert-base-NER", "AutoModelForTokenClassification"),
    "DistilBERT on SQuAD": partial(
        for_text, "distilbert/distilbert-base-cased-distilled-squad", "AutoModelForQuestionAnswering"
    ),
    "BART on MNLI": partial(for_text, "facebook/bart-large-mnli", CLASSIFIER),
    "timm's ResNet-50": partial(from_timm, "resnet50.a1_in1k"),
    "Whisper-base": partial(whisper, "openai/whisper-base"),
}
WITH_A_NEW_HEAD = {
    "DistilGPT2, new head": partial(for_text, DISTILGPT2, CLASSIFIER),
    "DistilBERT, new head": partial(for_text, DISTILBERT, CLASSIFIER),
    "RoBERTa, new head": partial(for_text, "FacebookAI/roberta-base", CLASSIFIER),
    "T5-small, new head": partial(for_text, "google-t5/t5-small", CLASSIFIER),
    "MiniLM, new head": partial(for_text, MINILM, CLASSIFIER, num_labels=5),
    "ResNet-18, new head": partial(from_timm, "resnet18.a1_in1k", num_classes=10),
    # These had no say in the thresholds.
    "SmolLM2, new head": partial(for_text, "HuggingFaceTB/SmolLM2-135M-Instruct", CLASSIFIER, num_labels=3),
    "MPNet, new head": partial(for_text, "sentence-transformers/all-mpnet-base-v2", CLASSIFIER, num_labels=1),
    "DINOv2, new head": partial(for_images, "facebook/dinov2-small", num_labels=7),
}
