from tests.spec_decode.conftest import cheap_drafts as cheap_drafts
