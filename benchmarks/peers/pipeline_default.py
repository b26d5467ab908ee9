"""The shortest transformers script that captions an image, with every default: MODEL IMAGE PROMPT"""

import sys

from transformers import pipeline

model, image, prompt = sys.argv[1:]
message = {"role": "user", "content": [{"type": "image", "path": image}, {"type": "text", "text": prompt}]}
print(pipeline("image-text-to-text", model)(text=[message], return_full_text=False)[0]["generated_text"])
