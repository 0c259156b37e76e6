// Why the service abstained.

import { formatIdentifier } from "../format.js";

const TEXT_BY_REASON = {
  low_confidence: "Below the threshold",
  guarantee_suspended: "The guarantee is suspended",
  guarantee_drifted: "This key’s images have drifted",
  blank: "The image is blank",
  greyscale: "The image has no colour",
  noise: "The image looks like noise",
  blurred: "The image is blurred",
  unfamiliar: "Unlike the training images",
  wrong_size: "Not the model’s size",
  wrong_shape: "Not the model’s shape",
  wrong_scale: "Not the model’s scale",
  wrong_depth: "Not the model’s bit depth",
  not_finite: "The model gave no usable score",
};

export const formatReason = (reason) => TEXT_BY_REASON[reason] ?? formatIdentifier(reason);
