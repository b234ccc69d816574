"""Models that are wired wrongly, and models that only look so.

A case takes `broken`, and gives (model, inputs, loss). It is listed with its finding and that finding's site.
"""

import math

import torch
import torch.nn.functional as F
from own_faults import Part
from real_models import mlp
from torch import nn
from torch.distributions import Categorical, Normal

MISWIRED, LOOKALIKES = [], []
BATCH, STEPS, WIDTH, WORDS = 24, 12, 32, 16


def miswired(kind, site):
    return lambda case: MISWIRED.append((case, kind, site)) or case


def lookalike(case):
    LOOKALIKES.append(case)
    return case


def classify(model, x):
    """The class is a function of the sample alone."""
    y = (x[..., 0].reshape(len(x), -1).sum(1) > 0).long()
    return model, x, lambda logits: F.cross_entropy(logits, y)


def series(batch=BATCH):
    return torch.randn(batch, STEPS, 8)


def encoder(batch_first=True):
    return nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, batch_first=batch_first)


@miswired("mixed_samples", "lstm")
def recurrence_along_the_batch(broken):
    parts = {"lstm": nn.LSTM(8, WIDTH, batch_first=not broken), "head": nn.Linear(WIDTH, 2)}
    return classify(Part(lambda self, x: self.head(self.lstm(x)[0].mean(1)), **parts), series())


@miswired("mixed_samples", "1.self_attn:scaled_dot_product_attention")
def attention_along_the_batch(broken):
    layers = nn.Linear(8, WIDTH), encoder(batch_first=not broken), Part(lambda _, h: h.mean(1)), nn.Linear(WIDTH, 2)
    return classify(nn.Sequential(*layers), series())


@miswired("mixed_samples", ":view")
def view_in_place_of_a_transpose(broken):
    def forward(self, x):
        return self.head(self.gru(x.view(STEPS, len(x), 8) if broken else x.transpose(0, 1))[0][-1])

    return classify(Part(forward, gru=nn.GRU(8, WIDTH), head=nn.Linear(WIDTH, 2)), series())


@miswired("mixed_samples", ":softmax")
def pooling_weights_over_the_batch(broken):
    def forward(self, x):
        h = self.net(x)
        return self.head((h * self.score(h).squeeze(2).softmax(0 if broken else 1)[..., None]).sum(1))

    return classify(Part(forward, net=mlp(8, 32, 32), score=nn.Linear(32, 1), head=nn.Linear(32, 2)), series())


@miswired("mixed_samples", "1")
def last_softmax_over_the_batch(broken):
    model, x = nn.Sequential(mlp(8, 32, 2), nn.LogSoftmax(0 if broken else 1)), torch.randn(64, 8)
    return model, x, lambda output: F.nll_loss(output, (x[:, 0] > 1).long())


@miswired("mixed_samples", ":reshape")
def heads_joined_without_moving_back(broken):
    def forward(self, x):
        heads = torch.stack([F.relu(each(x)) for each in self.heads])
        return self.net((heads if broken else heads.transpose(0, 1)).reshape(len(x), -1))

    heads = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)) for _ in range(3))
    return classify(Part(forward, heads=heads, net=mlp(48, 32, 2)), torch.randn(64, 8))


@miswired("mixed_samples", ":view")
def second_input_tiled_for_each_step(broken):
    def forward(self, x, context):
        context = context.repeat(STEPS, 1) if broken else context.repeat_interleave(STEPS, 0)
        return self.head(self.net(torch.cat([x.view(-1, 8), context], 1)).view(len(x), STEPS, WIDTH).mean(1))

    model, context = Part(forward, net=mlp(12, 32, WIDTH), head=mlp(WIDTH, 32, 2)), torch.randn(BATCH, 4)
    return model, (series(), context), lambda logits: F.cross_entropy(logits, (context[:, 0] > 0).long())


def sorted_by_length(arrange, loss):
    def forward(self, x, lengths):
        lengths, order = lengths.sort(descending=True)
        packed = nn.utils.rnn.pack_padded_sequence(x[order], lengths, batch_first=True)
        return arrange(self.head(self.gru(packed)[1][0]), order)

    x, model = series(), Part(forward, gru=nn.GRU(8, WIDTH), head=nn.Linear(WIDTH, 2))
    return model, (x, 1 + torch.arange(BATCH) % 4), lambda output: loss(output, (x[:, 0, 0] > 0).long())


@miswired("mixed_samples", ":getitem")
def batch_sorted_and_never_put_back(broken):
    return sorted_by_length(lambda logits, order: logits if broken else logits[order.argsort()], F.cross_entropy)


@lookalike
def labels_sorted_with_the_batch():
    return sorted_by_length(lambda *both: both, lambda output, y: F.cross_entropy(output[0], y[output[1]]))


@lookalike
def distances_to_prototypes():
    def forward(self, support, queries):
        centres = self.net(support).view(5, -1, WIDTH).mean(1)
        return -(self.net(queries)[:, None] - centres).square().sum(2)

    model, inputs = Part(forward, net=mlp(16, 64, WIDTH)), (torch.randn(25, 16), torch.randn(50, 16))
    return model, inputs, lambda logits: F.cross_entropy(logits, torch.arange(50) // 10)


@lookalike
def batch_norm_between_transposes():
    def forward(self, x):
        return self.head(F.relu(self.norm(self.conv(x.mT))).permute(2, 0, 1).mean(0))

    return classify(Part(forward, conv=nn.Conv1d(8, 32, 3), norm=nn.BatchNorm1d(32), head=nn.Linear(32, 2)), series())


@lookalike
def batch_norm_by_hand():
    def forward(self, x):
        h = self.first(x).flatten(0, 1)
        h = (h - h.mean(0)) / (h.var(0) + 1e-5).sqrt()
        return self.head(F.relu(h).view(len(x), STEPS, -1).mean(1))

    return classify(Part(forward, first=nn.Linear(8, 32), head=nn.Linear(32, 2)), series())


@lookalike
def time_first_transformer():
    layers = nn.Linear(8, WIDTH), encoder(batch_first=False), Part(lambda _, h: h.mean(0)), nn.Linear(WIDTH, 2)
    model, x, loss = classify(nn.Sequential(*layers), series())
    return model, x.transpose(0, 1).contiguous(), loss


@lookalike
def time_first_contrastive_pairs():
    model = Part(lambda self, x: (codes := self.gru(x)[0].mean(0)) @ codes.T, gru=nn.GRU(8, WIDTH))
    return model, series(STEPS), lambda scores: F.cross_entropy(scores, torch.arange(STEPS))


@lookalike
def time_first_tagger():
    parts = {"words": nn.Embedding(WORDS, WIDTH), "lstm": nn.LSTM(WIDTH, WIDTH), "head": nn.Linear(WIDTH, 3)}
    tags = torch.randint(3, (STEPS * BATCH,))
    model = Part(lambda self, x: self.head(self.lstm(self.words(x))[0]).view(-1, 3), **parts)
    return model, torch.randint(WORDS, (STEPS, BATCH)), lambda logits: F.cross_entropy(logits, tags)


@lookalike
def attention_between_a_graphs_nodes():
    def forward(self, x, edges):
        h = self.first(x)
        scores = (h @ h.T / 6).masked_fill(edges == 0, -math.inf)
        return self.net(scores.softmax(1) @ h)

    x, edges = torch.randn(40, 8), (torch.rand(40, 40) < 0.1).float() + torch.eye(40)
    model, _, loss = classify(Part(forward, first=nn.Linear(8, 32), net=mlp(32, 32, 2)), x)
    return model, (x, edges), loss


@lookalike
def messages_along_edges():
    def forward(self, x, edges):
        h = self.first(x)
        return self.net(h + torch.zeros_like(h).index_add(0, edges[1], h[edges[0]]) / 3)

    model, x, loss = classify(Part(forward, first=nn.Linear(8, 32), net=mlp(32, 32, 2)), torch.randn(40, 8))
    return model, (x, torch.randint(40, (2, 120))), loss


@lookalike
def contrastive_pairs():
    def forward(self, left, right):
        return F.normalize(self.left(left)) @ F.normalize(self.right(right)).T * 5

    model, x = Part(forward, left=mlp(8, 32, 16), right=mlp(8, 32, 16)), torch.randn(32, 8)
    return model, (x, x + 0.1), lambda z: F.cross_entropy(z, torch.arange(32)) + F.cross_entropy(z.T, torch.arange(32))


@lookalike
def experts_with_a_capacity():
    def forward(self, x):
        h = self.first(x).flatten(0, 1)
        gates = self.router(h).softmax(-1)
        chosen = F.one_hot(gates.argmax(-1), 4)
        gates = gates * (chosen * (chosen.cumsum(0) <= 50))
        h = h + sum(gates[:, place, None] * expert(h) for place, expert in enumerate(self.experts))
        return self.head(h.view(len(x), STEPS, -1).mean(1))

    parts = {"first": nn.Linear(8, 32), "router": nn.Linear(32, 4), "head": nn.Linear(32, 2)}
    return classify(Part(forward, experts=nn.ModuleList(mlp(32, 32, 32) for _ in range(4)), **parts), series())


@lookalike
def frames_folded_into_the_batch():
    def forward(self, x):
        return self.head(self.gru(self.net(x.reshape(-1, 8)).view(len(x), STEPS, -1))[0][:, -1])

    parts = {"net": mlp(8, 32, 32), "gru": nn.GRU(32, 32, batch_first=True), "head": nn.Linear(32, 2)}
    return classify(Part(forward, **parts), series())


def with_context(step, x, width=WIDTH):
    def forward(self, x):
        h = step(self, F.relu(self.first(x)))
        return self.head(h.mean(1) if h.ndim == 3 else h)

    parts = {"first": nn.Linear(8, WIDTH), "gate": nn.Linear(WIDTH, WIDTH), "head": mlp(width, 32, 2)}
    return classify(Part(forward, **parts), x)


@miswired("mixed_samples", ":mean")
def mean_of_the_batch_added(broken):
    return with_context(lambda self, h: self.gate(h + h.mean(0 if broken else 1, keepdim=True)), series())


@miswired("mixed_samples", ":amax")
def gate_from_the_maximum_of_the_batch(broken):
    return with_context(lambda self, h: h * self.gate(h.amax(0 if broken else 1, keepdim=True)).sigmoid(), series())


@miswired("mixed_samples", ":mean")
def batch_pooled_in_place_of_the_steps(broken):
    parts = {"gru": nn.GRU(8, WIDTH, batch_first=True), "head": nn.Linear(WIDTH, 2)}
    return Part(lambda self, x: self.head(self.gru(x)[0].mean(0 if broken else 1)), **parts), series()


@miswired("mixed_samples", "1")
def one_answer_for_the_whole_batch(broken):
    x = torch.randn(64, 8)
    model = nn.Sequential(mlp(8, 32, 32), Part(lambda _, h: h.mean(0) if broken else h), nn.Linear(32, 1))
    return model, x, lambda output: F.l1_loss(output, x[:, :1])


@miswired("mixed_samples", "lstm")
def last_step_of_a_padded_batch(broken):
    lengths = torch.tensor([3, 4, STEPS, 5, STEPS, 2, STEPS, 6])
    words = torch.randint(1, WORDS, (8, STEPS)) * (torch.arange(STEPS) < lengths[:, None])
    parts = {"words": nn.Embedding(WORDS, WIDTH), "lstm": nn.LSTM(WIDTH, WIDTH, batch_first=not broken)}
    model = Part(lambda self, x: self.head(self.lstm(self.words(x))[0][:, -1]), **parts, head=nn.Linear(WIDTH, 2))
    return model, words, lambda logits: F.cross_entropy(logits, lengths % 2)


@lookalike
def time_first_with_as_many_steps_as_samples():
    parts = {"lstm": nn.LSTM(8, WIDTH), "head": nn.Linear(WIDTH, 2)}
    return classify(Part(lambda self, x: self.head(self.lstm(x)[1][0][-1]), **parts), torch.randn(12, 12, 8))


@lookalike
def gaps_filled_with_the_batchs_mean():
    is_known = (torch.rand(64, 8) < 0.8).float()
    model = Part(lambda self, x: self.net(x * is_known + x.mean(0) * (1 - is_known)), net=mlp(8, 32, 2))
    return classify(model, torch.randn(64, 8))


@lookalike
def batch_statistics_taken_out_and_put_back():
    def step(self, h):
        mean, scale = h.mean(0), 1 + h.amax(0)
        return self.gate((h + mean * -1) / scale) * scale + mean

    return with_context(step, torch.randn(64, 8))


@lookalike
def minibatch_deviation():
    def step(self, h):
        return torch.cat([self.gate(h), (h - h.mean(0)).abs().mean(0).expand_as(h)], 1)

    return with_context(step, torch.randn(64, 8), 2 * WIDTH)


@lookalike
def prototypes_from_the_same_batch():
    def forward(self, x):
        codes = self.net(x)[:, None]
        return (codes * (codes * F.one_hot(y)[..., None]).sum(0)).sum(2) / 10

    y = torch.arange(40) % 4
    return Part(forward, net=mlp(8, 32, 32)), torch.randn(40, 8), lambda logits: F.cross_entropy(logits, y)


def tagger(sign, is_time_first=False, batch_first=False):
    """The batch shows its layout by this sign alone."""
    lengths = 1 + 7 * torch.arange(BATCH) % STEPS
    is_word = torch.arange(STEPS) < lengths[:, None]
    words, tags = torch.randint(1, WORDS, (BATCH, STEPS)), torch.randint(3, (BATCH, STEPS))
    if is_time_first:
        is_word, words, tags = is_word.T, words.T, tags.T
    inputs = {"padding": (words * is_word,), "mask": (words, is_word), "lengths": (words, lengths)}.get(sign, (words,))

    def loss(logits):
        if sign == "a target for each":
            return F.cross_entropy(logits.mean(0 if is_time_first else 1), lengths % 3)
        return F.cross_entropy(logits.flatten(0, 1), tags.where(is_word | (sign != "labels"), -100).flatten())

    parts = {"words": nn.Embedding(WORDS, WIDTH), "gru": nn.GRU(WIDTH, WIDTH, batch_first=batch_first)}
    model = Part(lambda self, x, *_: self.head(self.gru(self.words(x))[0]), **parts, head=nn.Linear(WIDTH, 3))
    return model, inputs, loss


def next_word(body, shift=1, **parts):
    """The words are independent, so no honest loss is under log(WORDS)."""

    def forward(self, words):
        return self.head(body(self, self.words(words) + self.places))

    text, places = torch.randint(WORDS, (BATCH, STEPS + 1)), nn.Parameter(torch.randn(STEPS, WIDTH))
    model = Part(forward, words=nn.Embedding(WORDS, WIDTH), places=places, **parts, head=nn.Linear(WIDTH, WORDS))
    return model, text[:, :-1], lambda logits: F.cross_entropy(logits.mT, text[:, shift : shift + STEPS])


def causal_mask():
    return nn.Transformer.generate_square_subsequent_mask(STEPS)


@miswired("label_leak", "layer.self_attn:scaled_dot_product_attention")
def encoder_layer_without_a_mask(broken):
    return next_word(lambda self, h: self.layer(h, None if broken else causal_mask()), layer=encoder())


@miswired("label_leak", "layer.self_attn:scaled_dot_product_attention")
def mask_the_wrong_way_round(broken):
    return next_word(lambda self, h: self.layer(h, causal_mask().T if broken else causal_mask()), layer=encoder())


@miswired("label_leak", ":softmax")
def softmax_over_the_queries(broken):
    def body(self, h):
        q, k, v = self.qkv(h).chunk(3, -1)
        return self.net(h + (q @ k.mT / 6 + causal_mask()).softmax(1 if broken else 2) @ v)

    return next_word(body, qkv=nn.Linear(WIDTH, 3 * WIDTH), net=mlp(WIDTH, WIDTH, WIDTH))


@miswired("label_leak", "conv")
def convolution_padded_on_both_sides(broken):
    def body(self, h):
        return F.relu(self.conv(F.pad(h.mT, (1, 1) if broken else (2, 0)))).mT

    return next_word(body, conv=nn.Conv1d(WIDTH, WIDTH, 3))


@miswired("label_leak", "gru")
def recurrence_both_ways(broken):
    gru = nn.GRU(WIDTH, WIDTH // (1 + broken), batch_first=True, bidirectional=broken)
    return next_word(lambda self, h: self.gru(h)[0], gru=gru)


@miswired("label_leak", ":cross_entropy")
def labels_not_shifted(broken):
    return next_word(lambda self, h: self.layer(h, causal_mask()), shift=int(not broken), layer=encoder())


@miswired("label_leak", "net.decoder.layers.0.self_attn:scaled_dot_product_attention")
def time_first_decoder_without_a_mask(broken):
    def forward(self, source, target):
        return self.head(self.net(self.words(source), self.words(target), tgt_mask=None if broken else causal_mask()))

    parts = {"words": nn.Embedding(WORDS, WIDTH), "net": nn.Transformer(WIDTH, 2, 1, 1, 64, 0.0)}
    source, target = torch.randint(WORDS, (9, BATCH)), torch.randint(WORDS, (STEPS + 1, BATCH))
    model = Part(forward, **parts, head=nn.Linear(WIDTH, WORDS))
    return model, (source, target[:-1]), lambda logits: F.cross_entropy(logits.flatten(0, 1), target[1:].flatten())


@miswired("label_leak", "0")
def forecast_that_sees_ahead(broken):
    signal = torch.randn(BATCH, STEPS + 1, 1)
    gru = nn.GRU(1, 16 // (1 + broken), batch_first=True, bidirectional=broken)
    model = nn.Sequential(gru, Part(lambda _, result: result[0]), nn.Linear(16, 1))
    return model, signal[:, :-1], lambda output: F.mse_loss(output, signal[:, 1:])


@miswired("mixed_samples", "lstm")
def language_model_without_batch_first(broken):
    parts = {"words": nn.Embedding(WORDS, WIDTH), "lstm": nn.LSTM(WIDTH, WIDTH, batch_first=not broken)}
    model = Part(lambda self, x: self.head(self.lstm(self.words(x))[0]), **parts, head=nn.Linear(WIDTH, WORDS))
    text = (torch.randint(WORDS, (BATCH, 1)) + torch.randint(3, (BATCH, 1)) * torch.arange(STEPS + 1)) % WORDS
    return model, text[:, :-1], lambda logits: F.cross_entropy(logits.mT, text[:, 1:])


@miswired("label_leak", "gru")
def one_hot_letters_read_both_ways(broken):
    parts = {"gru": nn.GRU(WORDS, WIDTH, batch_first=True, bidirectional=broken)}
    model = Part(lambda self, x: self.head(self.gru(x)[0]), **parts, head=nn.Linear(WIDTH * (1 + broken), WORDS))
    text = torch.randint(WORDS, (BATCH, STEPS + 1))
    return model, F.one_hot(text[:, :-1], WORDS).float(), lambda logits: F.cross_entropy(logits.mT, text[:, 1:])


@lookalike
def sentence_autoencoder():
    def body(self, h):
        return self.decoder(h, self.encoder(h)[1])[0]

    return next_word(body, **{name: nn.GRU(WIDTH, WIDTH, batch_first=True) for name in ("encoder", "decoder")})


@lookalike
def masked_language_model():
    model, text, _ = next_word(lambda self, h: self.layer(h), layer=encoder())
    hidden = torch.rand(text.shape) < 0.2
    return model, text.masked_fill(hidden, 0), lambda z: F.cross_entropy(z.mT, text.masked_fill(~hidden, -100))


@lookalike
def encoder_that_tags():
    model, text, _ = next_word(lambda self, h: self.layer(h), layer=encoder())
    return model, text, lambda logits: F.cross_entropy(logits.mT, (text + text.roll(-1, 1)) % WORDS)


@lookalike
def autoencoder_of_words():
    model, text, _ = next_word(lambda self, h: self.layer(h), layer=encoder())
    return model, text, lambda logits: F.cross_entropy(logits.mT, text)


@lookalike
def autoencoder_of_series():
    x = series()
    return mlp(8, 32, 4, 32, 8), x, lambda output: F.mse_loss(output, x)


def fit(last, targets, loss=F.mse_loss, outputs=1):
    x = torch.randn(128, 4)
    return nn.Sequential(mlp(4, 32, 32, outputs), last), x, lambda output: loss(output, targets(x))


@miswired("loss_mismatch", "1")
def sigmoid_for_large_targets(broken):
    return fit(nn.Sigmoid() if broken else nn.Identity(), lambda x: 3 + x[:, :1])


@miswired("loss_mismatch", "1")
def relu_for_signed_targets(broken):
    return fit(nn.ReLU() if broken else nn.Identity(), lambda x: x[:, :2], F.l1_loss, 2)


@miswired("loss_mismatch", "1")
def tanh_on_logits(broken):
    return fit(nn.Tanh() if broken else nn.Identity(), lambda x: x.argmax(1), F.cross_entropy, 4)


@miswired("loss_mismatch", ":nll_loss")
def nll_loss_on_logits(broken):
    return fit(nn.Identity() if broken else nn.LogSoftmax(1), lambda x: x.argmax(1), F.nll_loss, 4)


@miswired("softmax_before_loss", "1")
def nll_loss_on_probabilities(broken):
    return fit(nn.Softmax(1) if broken else nn.LogSoftmax(1), lambda x: x.argmax(1), F.nll_loss, 4)


@miswired("loss_mismatch", ":mse_loss")
def column_against_a_row(broken):
    return fit(nn.Identity(), lambda x: x[:, 0] if broken else x[:, :1])


@lookalike
def nll_loss_that_picks_probabilities():
    def focal(probabilities, labels):
        picked = -F.nll_loss(probabilities, labels, reduction="none")
        return -((1 - picked) ** 2 * picked.log()).mean()

    return fit(nn.Softmax(1), lambda x: (x[:, 0] > 0).long(), focal, 2)


@lookalike
def sigmoid_for_shares():
    return fit(nn.Sigmoid(), lambda x: x[:, :1].sigmoid())


@lookalike
def softplus_for_positive_targets():
    return fit(nn.Softplus(), lambda x: x[:, :1].abs())


@lookalike
def softly_capped_logits():
    return fit(Part(lambda _, z: 30 * torch.tanh(z / 30)), lambda x: x.argmax(1), F.cross_entropy, 4)


@lookalike
def ranking_of_all_pairs():
    def pairs(scores, y):
        return (F.softplus(scores - scores.T) * (y[:, None] < y)).mean()

    return fit(nn.Identity(), lambda x: x[:, 0], pairs)


@miswired("linear_network", "second")
def activation_whose_result_is_dropped(broken):
    def forward(self, x):
        h = self.first(x)
        active = F.relu(h)
        return self.second(h if broken else active)

    x = torch.randn(128, 4)
    model = Part(forward, first=nn.Linear(4, 32), second=nn.Linear(32, 1))
    return model, x, lambda output: F.mse_loss(output, x[:, :1].abs())


@lookalike
def one_layer():
    return classify(nn.Linear(8, 2), torch.randn(64, 8))


@lookalike
def linear_bottleneck():
    x = torch.randn(64, 32)
    return nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 32)), x, lambda output: F.mse_loss(output, x)


@lookalike
def low_rank_adapter():
    parts = {"base": nn.Linear(32, 32), "down": nn.Linear(32, 4), "up": nn.Linear(4, 32)}
    return Part(lambda self, x: self.base(x) + self.up(self.down(x)), **parts), torch.randn(64, 32)


@miswired("no_gradient", ":normal")
def sample_in_place_of_rsample(broken):
    def forward(self, x):
        mean, log_deviation = self.encoder(x).chunk(2, 1)
        code = Normal(mean, 0.1 * log_deviation.exp())
        return self.decoder(code.sample() if broken else code.rsample()), mean

    x = torch.randn(128, 4)
    model = Part(forward, encoder=mlp(4, 32, 8), decoder=mlp(4, 32, 4))
    return model, x, lambda output: F.mse_loss(output[0], x) + 1e-3 * output[1].square().mean()


@miswired("no_gradient", ":argmax")
def overlap_of_hard_choices(broken):
    def loss(logits, y):
        choices = F.one_hot(logits.argmax(1), 4) if broken else logits.softmax(1)
        return 1 - (choices * F.one_hot(y, 4)).sum(1).float().mean() + 1e-2 * logits.square().mean()

    return fit(nn.Identity(), lambda x: x.argmax(1), loss, 4)


def with_a_penalty(total):
    """The loss is `total` of the main term, a penalty on the outputs, and one on the weights."""
    model, x, loss = classify(mlp(8, 32, 2), torch.randn(64, 8))
    return model, x, lambda logits: total(loss(logits), logits.square().mean(), model[0].weight.square().sum())


@miswired("no_gradient", ":item")
def penalty_as_a_plain_number(broken):
    return with_a_penalty(lambda main, size, _: main / main.item() + 0.1 * (size.item() if broken else size))


@miswired("no_gradient", ":float")
def weight_decay_as_a_plain_number(broken):
    return with_a_penalty(lambda main, _, decay: main + 1e-4 * (float(decay.detach()) if broken else decay))


@miswired("no_gradient", ":numpy")
def penalty_through_numpy(broken):
    return with_a_penalty(lambda main, size, decay: main + (decay + (size.detach().numpy().sum() if broken else size)))


@miswired("no_gradient", ":item")
def bonus_as_a_plain_number(broken):
    return with_a_penalty(lambda main, size, _: main - 0.01 * (size.item() if broken else size))


@miswired("no_gradient", ":tensor")
def penalty_copied_into_a_new_tensor(broken):
    return with_a_penalty(lambda main, size, _: main + (torch.tensor([size], requires_grad=True) if broken else size))


@lookalike
def numbers_as_weights_and_a_baseline():
    return with_a_penalty(lambda main, size, decay: main * size.item() + 1e-3 * size.item() * decay - size.item())


@lookalike
def number_as_a_margin():
    return with_a_penalty(lambda main, size, _: F.relu(main + size.item()).mean() + 1)


@lookalike
def logged_accuracy():
    def forward(self, x, y):
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, y), "accuracy": (logits.argmax(1) == y).float().mean()}

    return Part(forward, net=mlp(4, 32, 4)), (torch.randn(64, 4), torch.randint(4, (64,)))


@lookalike
def actor_and_critic():
    def loss(output):
        policy, value = Categorical(logits=output[:, :3]), output[:, 3]
        action = policy.sample()
        reward = (action == 1).float()
        return -(policy.log_prob(action) * (reward - value.detach())).mean() + F.mse_loss(value, reward)

    return mlp(4, 32, 32, 4), torch.randn(64, 4), loss


@lookalike
def gaussian_policy():
    def loss(output):
        policy = Normal(output, 1.0)
        action = policy.sample()
        return (policy.log_prob(action) * (action - 1).square()).mean()

    return mlp(4, 32, 32, 2), torch.randn(64, 4), loss


@lookalike
def target_from_the_same_network():
    def forward(self, state, later):
        return self.net(state)[:, 0], 1 + 0.9 * self.net(later).max(1).values.detach()

    return Part(forward, net=mlp(4, 32, 32, 3)), (torch.randn(64, 4), torch.randn(64, 4)), lambda q: F.mse_loss(*q)


@miswired("unscaled_inputs", "net.0")
def raw_time_steps(broken):
    def forward(self, x, t):
        return self.net(torch.cat([x, t[:, None] if broken else t[:, None] / 1000], 1))

    x, t = torch.randn(128, 4), torch.randint(1000, (128,))
    return Part(forward, net=mlp(5, 32, 32, 4, activation=nn.Tanh)), (x, t), lambda output: F.mse_loss(output, x)


@lookalike
def time_steps_as_waves():
    def forward(self, x, t):
        angles = t[:, None] * torch.logspace(0, -3, 8)
        return self.net(torch.cat([x, angles.sin(), angles.cos()], 1))

    return Part(forward, net=mlp(20, 32, 32, 4)), (torch.randn(128, 4), torch.randint(1000, (128,)))


def early_steps_recalled(model):
    x = torch.randn(64, 40, 4)
    return model, x, lambda output: F.mse_loss(output, x[:, :12, :1].sum(1) / 3.5)


@miswired("vanishing_over_time", "carry")
def loop_written_by_hand(broken):
    def forward(self, x):
        h = x.new_zeros(len(x), 32)
        for step in x.unbind(1):
            h = torch.tanh(self.read(step) / 8 + self.carry(h))
        return self.head(h)

    carry = nn.Linear(32, 32, bias=False)
    nn.init.orthogonal_(carry.weight, 0.3 if broken else 1.0)
    return early_steps_recalled(Part(forward, read=nn.Linear(4, 32), carry=carry, head=nn.Linear(32, 1)))


@miswired("vanishing_over_time", ":add")
def scan_written_by_hand(broken):
    def forward(self, x):
        h, decay = 0, self.decay.sigmoid()
        for step in self.read(x).unbind(1):
            h = decay * h + step / 4
        return self.head(h)

    decay = nn.Parameter(torch.linspace(-2, -1, 32) if broken else torch.linspace(1, 6, 32))
    return early_steps_recalled(Part(forward, read=nn.Linear(4, 32), decay=decay, head=mlp(32, 32, 1)))
