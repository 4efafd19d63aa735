"""The formula layer from text to a dense matrix, for tests to compare."""

import numpy as np

from ratefit.data.columns import Origin
from ratefit.data.frames import to_frame
from ratefit.formula.design_spec import learn_design
from ratefit.formula.model_frame import build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.screening import convert_frame
from ratefit.formula.terms import read_formula
from ratefit.model.encoding import encode_frame


class EncodedFormula:
    def __init__(self, formula, data, exposure=None):
        self.frame = build_model_frame(ModelSpec(read_formula(formula), exposure), data)
        self.design_spec = learn_design(self.frame)
        self.encoder, self.partitions = encode_frame(self.frame, self.design_spec)
        self.names = list(self.design_spec.names)
        self.designs = self.partitions.map_reduce(lambda rows: [rows.design])

    @property
    def matrix(self):
        return np.vstack([self._to_uncentred(design) for design in self.designs])

    def encode_rows(self, new_data):
        spec = self.design_spec.spec
        frame = to_frame(new_data, spec.predictors or list(new_data))
        chunk = convert_frame(spec, frame, Origin(), self.design_spec.text_columns)
        return self._to_uncentred(self.encoder.build_design(chunk))

    def _to_uncentred(self, design):
        return design.to_dense().T + self.encoder.centre
