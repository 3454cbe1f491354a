"""Text that tokenizers tend to get wrong."""

SAMPLES = [
    "",
    " ",
    "Why is the sky blue?",
    "  two spaces, three   inside and two after  ",
    "I'm sure they'll say it's what we'd've done; DON'T SHOUT, HE'S here, it'ſ odd.",
    "1 12 123 1234 12345 3.14159 -7e10 1,000,000 ٣٤٥ ²³ ½ Ⅻ 一二三",
    "def f(x):\n\tif x:\r\n        return {'a': [1, 2]}  \n\n\n# done\r",
    "naïve café Ångström nai\u0308ve cafe\u0301 A\u030angstro\u0308m \u212b ﬁn ǅ ß İı",
    "a\u0301\u0323\u0327\u0345\u0334 \u1100\u1161\u11a8 가\u11a7 각 \u0958 \ufdfa",
    "天空为什么是蓝色的？日本語のテキスト、カタカナ。한국어 문장입니다.",
    "Привет, мир! Γειά σου κόσμε. مرحبا بالعالم שלום עולם नमस्ते दुनिया สวัสดี",
    "👩\u200d👩\u200d👧 🇫🇷 👍🏽 ❤\ufe0f \U0001fae8 \U0001fae9 \U00031350 \U0010ffff",
    "a\u00a0b\u180e\u180e c\u2003d\u2028e\u3000f\u0085g\u200bh\ufeffi\x1c\x1f j\x0b\x0c",
    "\x00\x01\x04\x7f\x80\xad\ufffd",
    "▁ ▁▁a▁ Ġ Ċ <0x0A> <0xFF>",
    "<s> a</s>b <unk><|im_start|>user\nhi<|im_end|>\n<|endoftext|><|im_ <think> x </think>",
    "a [L] b[R]  c [LR]\n[W] x[W] [W]y _[W] [N] [N]x e\u0301t\u00e9 ét <｜User｜>\u3000[L]",
]

FRAGMENTS = sorted(
    {word for sample in SAMPLES for word in sample.split(" ")}
    | set("".join(SAMPLES))
    | {"<s>", "</s>", "[L]", "[R]", "[LR]", "[W]", "[N]", "<|im_end|>", "'s", "'LL"}
)
SPACES = [" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t"]


def characters(end=0x110000):
    return [chr(point) for point in range(end) if not 0xD800 <= point < 0xE000]


def random_character(rng):
    point = rng.randrange(rng.choice([0x80, 0x800, 0xD800, 0x20000, 0x110000]))
    return chr(point) if not 0xD800 <= point < 0xE000 else "?"


def random_text(rng):
    kinds = [
        lambda: rng.choice(FRAGMENTS),
        lambda: rng.choice(SPACES),
        lambda: random_character(rng),
    ]
    parts = rng.choices(kinds, weights=[5, 3, 2], k=rng.randrange(30))
    return "".join(part() * rng.choice([1, 1, 1, 1, 2, 5]) for part in parts)
